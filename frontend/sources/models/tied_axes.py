"""Makes dynamic axes of the `--input` flags equal: those of one name, and those that the model needs to be.

Tracing finds only some of the latter. A transformer indexes its mask by the batch of its tokens, for one, and
that leaves the mask with a batch of its own.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations, product

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.eager.running import copied, resized, run_eagerly, state_restored
from ptekit.frontend.sources.models.input_specs import InputSpec

# An input's position, and one of its axes.
Axis = tuple[int, int]
Tie = tuple[Axis, Axis]

# Each further axis doubles the calls that it takes to try them.
_MOST_TRIED_TOGETHER = 5


def tie_axes(module: torch.nn.Module, specs: Sequence[InputSpec], examples: Sequence[torch.Tensor]) -> None:
    """From here on, the module checks that tied axes are equal, so tracing gives them one symbol.

    A shared `torch.export.Dim` would do that too. But tracing refuses every guard on one, even a guard that
    holds throughout its range.
    """
    named: dict[str, list[Axis]] = defaultdict(list)
    alike: dict[tuple[int, int, int], list[Axis]] = defaultdict(list)
    for position, spec in enumerate(specs):
        for axis, least in spec.least.items():
            if axis in spec.names:
                named[spec.names[axis]].append((position, axis))
            else:
                alike[axis, least, spec.shape[axis]].append((position, axis))

    _check_on_each_call(module, [(axes[0], other) for axes in named.values() for other in axes[1:]])
    for axes in alike.values():
        if 1 < len(axes) <= _MOST_TRIED_TOGETHER:
            _check_on_each_call(module, _needed_ties(module, specs, examples, axes))


def _check_on_each_call(module: torch.nn.Module, ties: Sequence[Tie]) -> None:
    def check(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        for (one, axis), (other, other_axis) in ties:
            if inputs[one].shape[axis] != inputs[other].shape[other_axis]:
                raise ValueError(f"axis {axis} of input {one} must equal axis {other_axis} of input {other}")

    if ties:
        module.register_forward_pre_hook(check)


def _needed_ties(
    module: torch.nn.Module,
    specs: Sequence[InputSpec],
    examples: Sequence[torch.Tensor],
    axes: Sequence[Axis],
) -> list[Tie]:
    """Calls the model with these axes, which have one range, at each mixture of two sizes.

    Two of them are tied if the model fails whenever a certain one of the two is the shorter.
    """
    position, axis = axes[0]
    short = _small_size(specs[position], axis)
    long = short + 1

    def runs(sizes: Sequence[int]) -> bool:
        shapes = [[_small_size(spec, each) for each in range(len(spec.shape))] for spec in specs]
        for (position, axis), size in zip(axes, sizes, strict=True):
            shapes[position][axis] = size
        inputs = copied(tuple(map(resized, examples, shapes)))
        for each in inputs:
            if each.dim() and each.numel() and not each.is_floating_point():
                # transformers never looks at a mask of nothing but ones.
                each[..., -1] = 0
        try:
            run_eagerly(module, inputs, {})
        except UsageError:
            return False
        return True

    with state_restored(module):
        if not (runs([short] * len(axes)) and runs([long] * len(axes))):
            return []
        valid = [sizes for sizes in product((short, long), repeat=len(axes)) if runs(sizes)]
    return [
        (axes[one], axes[other])
        for one, other in combinations(range(len(axes)), 2)
        if not {(short, long), (long, short)} <= {(sizes[one], sizes[other]) for sizes in valid}
    ]


def _small_size(spec: InputSpec, axis: int) -> int:
    """It leaves room for a larger one, and if it can, avoids 1, which would broadcast."""
    if axis not in spec.least:
        return spec.shape[axis]
    return min(max(spec.least[axis], 2), spec.shape[axis] - 1)
