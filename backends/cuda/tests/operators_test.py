"""What is delegated gives eager's answers, and what is not has a reason."""

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge_transform_and_lower
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import ptekit
from ptekit.backends.cuda import CudaPartitioner, verdict
from ptekit.backends.cuda.compiling import symbols
from ptekit.backends.cuda.operators.convolution import convolution
from ptekit.backends.cuda.tests.programs import check, is_whole, lower
from ptekit.tests.support.compare import assert_close, assert_matches_eager
from ptekit.tests.support.cuda_simulator import cuda_simulator
from ptekit.tests.support.models import Function, export, randn, seeded

IMAGE = randn(2, 4, 9, 8)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_a_rewritten_convolution_is_the_same_convolution(data):
    def axes(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    rank, groups, inputs, outputs = (data.draw(st.integers(1, 3)) for _ in range(4))
    transposed, stride, padding, dilation = data.draw(st.booleans()), axes(1, 3), axes(0, 2), axes(1, 2)
    extra = [data.draw(st.integers(0, step - 1)) * transposed for step in stride]
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    operands = randn(2, groups * inputs, *axes(5, 8)), randn(*channels, *axes(1, 3)), randn(groups * outputs)
    assume(
        not transposed
        or all(
            (size - 1) * step >= 2 * pad
            for size, step, pad in zip(operands[0].shape[2:], stride, padding, strict=True)
        )
    )
    expected = torch.convolution(*operands, stride, padding, dilation, transposed, extra, groups)
    assert_close(convolution(*operands, stride, padding, dilation, groups, transposed, extra), expected)


def test_every_kind_of_convolution_compiles():
    layers = nn.ModuleList(
        [
            *(
                nn.Conv2d(4, 6, 3, 2, 1),
                nn.Conv2d(4, 4, 3, 1, 1, groups=4),
                nn.Conv2d(4, 6, 3, 1, 2, 2, groups=2),
            ),
            *(
                nn.Conv2d(4, 5, 1),
                nn.Conv2d(4, 5, (2, 3), padding="same"),
                nn.ConvTranspose2d(4, 6, 3, 2, 1, 1),
            ),
            nn.Conv3d(2, 3, 2),
        ]
    )
    model = Function(lambda m, x: [layer(x) for layer in m.layers], layers=seeded(layers))
    assert is_whole(check(model, (IMAGE,)).report)


def test_operators_that_are_tried_first_are_delegated_and_right():
    def mixed(x, index):
        return (
            *(
                F.max_pool2d(x, 3, 2, 1),
                F.interpolate(x, scale_factor=2.0, mode="bilinear"),
                F.group_norm(x, 2),
            ),
            *(x.cumsum(1), x.argmax(2), x[:, index], x.sort()[0], x.var(1), x.log_softmax(1), x.erf() > 0),
            torch.einsum("bchw,bdhw->bcd", x, x),
        )

    assert is_whole(check(Function(mixed), (IMAGE, torch.tensor([0, 3, -1]))).report)


def test_results_may_be_views_inputs_scalars_empty_or_channels_last():
    model = Function(lambda x, y: (x.t()[1:], x.expand(2, 3, 4), x.sum(), x[:0] + 1, x, y.relu().flatten(1)))
    check(model, (randn(3, 4), IMAGE.contiguous(memory_format=torch.channels_last)))


def test_a_position_read_from_a_tensor_stays_on_the_gpu():
    def write(m, x, position):
        start = position[0].item()
        torch._check(start >= 0)
        torch._check(start + len(x) <= 16)
        m.cache.narrow(0, start, len(x)).copy_(x)
        return m.cache.sum(0)

    calls = [(randn(2, 8, seed=start), torch.tensor([start])) for start in (3, 14, 4)]
    assert is_whole(check(Function(write, cache=torch.ones(16, 8)), *calls).report)


@pytest.mark.extended
def test_a_short_topk_ranks_ties_nans_and_infinities():
    def best(x):
        values, indices = x.topk(3)
        return (
            values,
            x.gather(1, indices),
            indices.sort().values.diff().gt(0),
            x.topk(2, 0, largest=False)[0],
        )

    x = randn(4, 6).round()
    x[0, 1:3] = x[2] = torch.nan
    x[1, :4] = -torch.inf
    assert is_whole(check(Function(best), (x,)).report)


def test_an_operator_without_a_kernel_stays_on_the_cpu_and_sizes_do_not_cross():
    def split(x):
        top = (x.view(x.shape[0] * 2, 4) * 2).repeat(1, 130).topk(2)[0]
        return top.view(x.shape[0], 4) + torch.arange(x.shape[0])[:, None]

    model, calls = Function(split), [(randn(rows, 8),) for rows in (5, 1, 9)]
    report = check(model, *calls, dynamic=[{0: 9}]).report
    assert [(item.operator, item.reason) for item in report.cpu_operators] == [
        ("aten.topk.default", "Inductor would call aoti_torch_cuda_topk, which the runtime lacks")
    ]
    edge = to_edge_transform_and_lower(
        export(model, *calls[0], dynamic=[{0: 9}]), partitioner=[CudaPartitioner([])]
    )
    assert_matches_eager(cuda_simulator, edge.to_executorch(), model, *calls)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.double() @ x.double(), "no cuBLAS"),
        (lambda x: x.nonzero(), "depends on the values"),
        (lambda x: torch.fft.rfft(x), "no torch.complex64 tensors"),
        (lambda x: torch.linalg.cholesky_ex(x)[0], "Inductor"),
    ],
)
def test_refusals_have_reasons(function, reason):
    calls = [
        node for node in export(Function(function), randn(4, 4)).graph.nodes if node.op == "call_function"
    ]
    options = ptekit.backends.cuda.BACKEND.options()
    verdicts = [verdict.verdict(node, {}, options) for node in calls if "assert" not in node.name]
    assert reason in next(result.reason for result in verdicts if not result.accepted)


def test_a_fallback_that_slips_through_is_caught_in_the_library(monkeypatch):
    monkeypatch.setattr(verdict, "KNOWN_OPERATORS", {"topk"})
    assert "aoti_torch_cuda_topk" not in symbols.provided()
    with pytest.raises(
        ptekit.PtekitError, match="calls aoti_torch_cuda_topk, which ExecuTorch's runtime lacks"
    ):
        lower(Function(lambda x: x.topk(2)[0]), randn(3, 600))
