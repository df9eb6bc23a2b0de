"""Makes dynamic axes of the `--input` flags equal: those of one name, and those that the model needs to be.

Tracing finds only some of the equalities that a model needs. For example, a transformer indexes its mask by
the batch size of its tokens, which leaves the mask's own batch size unconstrained.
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
    """Adds a hook that checks that tied axes are equal, so that tracing gives them one symbol.

    A shared `torch.export.Dim` would do that too. But tracing refuses every guard on one, even a guard that
    holds throughout its range.
    """
    by_name: dict[str, list[Axis]] = defaultdict(list)
    # Unnamed axes are grouped by their number, lower bound and upper bound.
    by_range: dict[tuple[int, int, int], list[Axis]] = defaultdict(list)
    for position, spec in enumerate(specs):
        for axis, least in spec.least.items():
            if axis in spec.names:
                by_name[spec.names[axis]].append((position, axis))
            else:
                by_range[axis, least, spec.shape[axis]].append((position, axis))

    _check_on_each_call(module, [(axes[0], other) for axes in by_name.values() for other in axes[1:]])
    for axes in by_range.values():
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
    """Finds which of these axes, which have one range, the model needs to be equal.

    It calls the model with every combination of a short and a long size. Two axes are independent only if
    the model runs with each of them as the shorter one.
    """
    position, axis = axes[0]
    short = _small_size(specs[position], axis)
    long = short + 1

    def runs(sizes: Sequence[int]) -> bool:
        shapes = [[_small_size(spec, number) for number in range(len(spec.shape))] for spec in specs]
        for (position, axis), size in zip(axes, sizes, strict=True):
            shapes[position][axis] = size
        inputs = copied(tuple(map(resized, examples, shapes)))
        for tensor in inputs:
            if tensor.dim() and tensor.numel() and not tensor.is_floating_point():
                # transformers never looks at a mask of nothing but ones.
                tensor[..., -1] = 0
        try:
            run_eagerly(module, inputs, {})
        except UsageError:
            return False
        return True

    with state_restored(module):
        if not (runs([short] * len(axes)) and runs([long] * len(axes))):
            return []
        valid = [sizes for sizes in product((short, long), repeat=len(axes)) if runs(sizes)]
    ties = []
    for one, other in combinations(range(len(axes)), 2):
        valid_pairs = {(sizes[one], sizes[other]) for sizes in valid}
        are_independent = (short, long) in valid_pairs and (long, short) in valid_pairs
        if not are_independent:
            ties.append((axes[one], axes[other]))
    return ties


def _small_size(spec: InputSpec, axis: int) -> int:
    """Returns a small size for an axis, below its upper bound.

    It avoids 1, which would broadcast, if it can.
    """
    if axis not in spec.least:
        return spec.shape[axis]
    return min(max(spec.least[axis], 2), spec.shape[axis] - 1)
