"""The flash attention kernel against eager. Each model holds many calls, since each model costs a compile."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from ptekit.backends.cuda.tests.programs import check, is_whole, kernels
from ptekit.tests.support.models import Function, randn


def inputs(queries, keys, dtype):
    allowed = randn(2, 1, queries, keys) > -0.5
    allowed[0, 0, 0] = False
    bias = randn(queries, keys)
    bias[-1] = -torch.inf
    # A row of the least finite value is not masked: it attends to all alike.
    bias[queries // 2] = torch.finfo(dtype).min if dtype == torch.float32 else -100
    return randn(2, queries, 4, 24).to(dtype), randn(2, keys, 6, 24).to(dtype), allowed, bias.to(dtype)


def every_variant(q, kv, allowed, bias):
    q, (k, v) = q.transpose(1, 2), kv.transpose(1, 2).split([4, 2], 1)
    return (
        attend(q, k, k.flip(1), is_causal=True),
        attend(q, k[:, :2], v, allowed, enable_gqa=True),
        attend(q, k, k[..., 3:8], bias, scale=0.7),
        attend(q[0], k[1, :1], v[0, :1]),
    )


# Half of the unit in the last place would be the least possible. Eager rounds at other points.
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        (torch.float32, 1e-5),
        pytest.param(torch.float16, 2e-3, marks=pytest.mark.extended),
        (torch.bfloat16, 2e-2),
    ],
    ids=str,
)
def test_every_variant_at_lengths_on_and_off_the_tile(dtype, tolerance):
    calls = [inputs(queries, keys, dtype) for queries, keys in ((20, 37), (1, 1), (70, 5), (32, 64))]
    dynamic = [{1: 70}, {1: 64}, {2: 70, 3: 64}, {0: 70, 1: 64}]
    lowered = check(Function(every_variant), *calls, dynamic=dynamic, tolerance=tolerance)
    assert is_whole(lowered.report) and not lowered.report.notes
    assert sum(kernel.function.startswith("ptekit_flash_attention") for kernel in kernels(lowered)) == 4


def test_variants_that_the_kernel_lacks_go_by_math_and_are_reported():
    model = Function(lambda wide, deep: (attend(wide, wide, wide), attend(deep, deep, deep, is_causal=True)))
    lowered = check(model, (randn(1, 1, 3, 264), randn(2, 1, 2, 5, 8)))
    assert is_whole(lowered.report)
    assert [note.description for note in lowered.report.notes] == [
        "decomposed by the math route: the kernel takes heads of size 256 or less",
        "decomposed by the math route: the kernel takes tensors of one rank, 4 or less",
    ]
