"""Runs a program on the user's sample inputs, to see what each layer is given."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.encodings.layers import Layer, LayerKind
from ptekit.exir_ext.errors import PtekitError, UsageError, first_line
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.evaluation import evaluate
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input
from ptekit.exir_ext.graph.provenance import describe
from ptekit.exir_ext.quantization.matching import Misfit, Sample, Signature
from ptekit.exir_ext.quantization.rounding import InputMoments

_LONGEST_FOR_FEEDBACK = 8192
# Of an image's windows, a sample gives about this many.
_MOST_WINDOWS = 8192


def samples_by_method(calibration: Any, methods: Mapping[str, ExportedProgram]) -> dict[str, list[Sample]]:
    """Each call goes to every method that takes it."""
    if isinstance(calibration, str | bytes | Mapping | torch.Tensor) or not isinstance(calibration, Iterable):
        raise UsageError(
            f"calibration must be a list with the inputs of each call, not a {type(calibration).__name__}"
        )
    signatures = {name: Signature(program) for name, program in methods.items()}
    found: dict[str, list[Sample]] = {name: [] for name in methods}
    for number, inputs in enumerate(calibration):
        faults = []
        for name, signature in signatures.items():
            try:
                found[name].append(signature.sample_from(inputs))
            except Misfit as fault:
                faults.append(f"{name} {fault}")
        if len(faults) == len(methods):
            raise UsageError(f"calibration call {number} does not fit the model: {'; '.join(faults)}")
    if not any(found.values()):
        raise UsageError("calibration has no inputs")
    return found


@dataclass
class Observations:
    # By the layer's call.
    moments: dict[Node, InputMoments] = field(default_factory=dict)
    # Of its input, taken to include zero.
    ranges: dict[Node, tuple[float, float]] = field(default_factory=dict)


@torch.no_grad()
def observe(
    program: ExportedProgram, layers: Iterable[Layer], samples: Sequence[Sample], for_feedback: bool = True
) -> Observations:
    readers: dict[Node, list[Layer]] = {}
    for layer in layers:
        if layer.kind in (LayerKind.LINEAR, LayerKind.CONVOLUTION):
            readers.setdefault(_watched_for(layer), []).append(layer)
    found = Observations()

    def watch(node: Node, x: Any) -> Any:
        counted: dict[Any, InputMoments] = {}
        for layer in readers.get(node, ()):
            low, high = (float(end) for end in x.aminmax())
            if not math.isfinite(high - low):
                raise UsageError(f"calibration gives {describe(layer.call)} an infinity or a NaN")
            before = found.ranges.get(layer.call, (0.0, 0.0))
            found.ranges[layer.call] = min(before[0], low), max(before[1], high)
            # Linear layers that read one tensor share their moments.
            key = LayerKind.LINEAR if layer.kind is LayerKind.LINEAR else layer
            if key not in counted and layer.groups == 1:
                counted[key] = _with_more(
                    found.moments.get(layer.call), _vectors(layer, x.float()), for_feedback
                )
            if key in counted:
                found.moments[layer.call] = counted[key]
        return x

    watch_each(program, samples, watch)
    return found


def watch_each(program: ExportedProgram, samples: Sequence[Sample], watch: Any) -> None:
    """Runs each sample, from the initial state."""
    for number, sample in enumerate(samples):
        announce(f"calibrating, on call {number + 1} of {len(samples)}")
        try:
            evaluate(program, sample, watch)
        except PtekitError:
            raise
        except Exception as error:
            raise UsageError(
                f"the model does not run on calibration call {number}: {first_line(error)}"
            ) from error


def _watched_for(layer: Layer) -> Node:
    """A decoder's head is given only the last row, but another call might give it any of the others."""
    x = layer.input
    if layer.kind is LayerKind.LINEAR and aten_op(x) is aten.slice.Tensor and not programs.is_static(x):
        rank = x.meta["val"].dim()
        return first_input(x) if arguments(x)["dim"] % rank < rank - 1 else x
    return x


def _with_more(earlier: InputMoments | None, vectors: torch.Tensor, for_feedback: bool) -> InputMoments:
    in_pairs = for_feedback and vectors.shape[1] <= _LONGEST_FOR_FEEDBACK
    products = vectors.T @ vectors if in_pairs else vectors.square().sum(0)
    return InputMoments(products.add_(earlier.products) if earlier else products)


def _vectors(layer: Layer, x: torch.Tensor) -> torch.Tensor:
    if layer.kind is LayerKind.LINEAR:
        return x.reshape(-1, x.shape[-1])
    args, window = arguments(layer.call), layer.weight.meta["val"].shape[2:]

    def per_axis(name: str) -> list[int]:
        values = [0] if isinstance(args[name], str) else list(args[name])
        return values * (len(window) // len(values))

    x = x.reshape(-1, *x.shape[-1 - len(window) :])
    spans = [gap * (size - 1) + 1 for size, gap in zip(window, per_axis("dilation"), strict=True)]
    margins = [
        max(pad, span - size) for pad, span, size in zip(per_axis("padding"), spans, x.shape[2:], strict=True)
    ]
    x = F.pad(x, [margin for margin in reversed(margins) for _ in range(2)])
    for axis, (span, step, gap) in enumerate(
        zip(spans, per_axis("stride"), per_axis("dilation"), strict=True)
    ):
        x = x.unfold(2 + axis, span, step)[..., ::gap]
    windows = x.movedim(1, 1 + len(window))
    places = windows.shape[: 1 + len(window)]
    chosen = torch.arange(0, places.numel(), places.numel() // _MOST_WINDOWS | 1)
    return windows[torch.unravel_index(chosen, places)].flatten(1)
