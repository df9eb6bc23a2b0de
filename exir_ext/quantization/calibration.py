"""Runs a program on the user's sample inputs, and collects statistics of each layer's input."""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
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
from ptekit.exir_ext.offload.mapped_files import Spill, release_pages
from ptekit.exir_ext.offload.row_cache import exact_linear
from ptekit.exir_ext.quantization.matching import InputMismatch, Sample, Signature
from ptekit.exir_ext.quantization.rounding import InputMoments

# Error feedback needs a matrix of this size squared, so a layer with more inputs does without it.
_LONGEST_FOR_FEEDBACK = 8192
# About this many of a convolution's windows are taken from each sample.
_MOST_WINDOWS = 8192


def samples_by_method(calibration: Any, methods: Mapping[str, ExportedProgram]) -> dict[str, list[Sample]]:
    """Assigns each calibration call to every method that accepts its inputs."""
    if isinstance(calibration, str | bytes | Mapping | torch.Tensor) or not isinstance(calibration, Iterable):
        raise UsageError(
            f"calibration must be a list with the inputs of each call, not a {type(calibration).__name__}"
        )
    signatures = {name: Signature(program) for name, program in methods.items()}
    samples: dict[str, list[Sample]] = {name: [] for name in methods}
    for number, inputs in enumerate(calibration):
        mismatches = []
        for name, signature in signatures.items():
            try:
                samples[name].append(signature.sample_from(inputs))
            except InputMismatch as mismatch:
                mismatches.append(f"{name} {mismatch}")
        if len(mismatches) == len(methods):
            raise UsageError(f"calibration call {number} does not fit the model: {'; '.join(mismatches)}")
    if not any(samples.values()):
        raise UsageError("calibration has no inputs")
    return samples


def require_variety(method: str, samples: Sequence[Sample]) -> None:
    """Refuses samples in which each input has only one value, since they show no activation's range."""
    for values in zip(*samples, strict=True):
        tensors = [torch.as_tensor(x) for x in values if isinstance(x, torch.Tensor | int | float)]
        filled = [x for x in tensors if x.numel()]
        if any((x != filled[0].flatten()[0]).any() for x in filled):
            return
    if samples and samples[0]:
        raise UsageError(
            f"the calibration data of {method} is constant, such as all zeros, so it says nothing of the "
            "ranges of activations: give typical inputs"
        )


@dataclass
class Observations:
    """The statistics that calibration gathered."""

    # The second moments of each layer's input, by the layer's call.
    moments: dict[Node, InputMoments] = field(default_factory=dict)
    # The least and the largest element of each tensor that was asked for, widened to include zero.
    ranges: dict[Node, tuple[float, float]] = field(default_factory=dict)

    def update(self, other: "Observations") -> None:
        self.moments |= other.moments
        for tensor, (low, high) in other.ranges.items():
            known_low, known_high = self.ranges.get(tensor, (0.0, 0.0))
            self.ranges[tensor] = min(low, known_low), max(high, known_high)


@torch.no_grad()
def observe(
    program: ExportedProgram,
    layers: Iterable[Layer],
    samples: Sequence[Sample],
    for_feedback: Callable[[Layer], bool] = lambda _: True,
    tensors: Container[Node] = (),
    spill: Spill | None = None,
) -> Observations:
    """Runs the samples, and returns the moments of the layers' inputs and the ranges of `tensors`.

    With a `spill`, large moments wait there.
    """
    layers_by_input: dict[Node, list[Layer]] = {}
    for layer in layers:
        if layer.kind in (LayerKind.LINEAR, LayerKind.CONVOLUTION, LayerKind.EXPERTS):
            layers_by_input.setdefault(_observed_input(layer), []).append(layer)
    observed = Observations()

    def watch(node: Node, x: Any) -> Any:
        if node in tensors:
            ends = torch.tensor([*observed.ranges.get(node, (0.0,)), *(x.aminmax() if x.numel() else ())])
            observed.ranges[node] = float(ends.min()), float(ends.max())
        updated: dict[LayerKind | Layer, InputMoments] = {}
        for layer in layers_by_input.get(node, ()):
            low, high = (float(end) for end in x.aminmax())
            if not math.isfinite(high - low):
                raise UsageError(f"calibration gives {describe(layer.call)} an infinity or a NaN")
            # Linear layers with the same input share their moments.
            key = LayerKind.LINEAR if layer.kind is LayerKind.LINEAR else layer
            # Only with int8 activations do a convolution's groups share their moments.
            if key not in updated and (layer.groups == 1 or node in tensors):
                earlier = observed.moments.get(layer.call)
                products = _products(_input_vectors(layer, x.float()), for_feedback(layer))
                updated[key] = _accumulated(earlier, products, spill)
            if key in updated:
                observed.moments[layer.call] = updated[key]
        return x

    watch_each(program, samples, watch)
    return observed


def watch_each(
    program: ExportedProgram, samples: Sequence[Sample], watch: Callable[[Node, Any], Any]
) -> None:
    """Runs each sample from the initial state, and passes every node's value through `watch`."""
    for number, sample in enumerate(samples):
        announce(f"calibrating, on call {number + 1} of {len(samples)}")
        try:
            # A weight must be rounded alike whether it is in memory or in its checkpoint.
            # The outputs may be as large as a whole KV cache.
            evaluate(program, sample, watch, kernels={aten.linear.default: exact_linear}, keeps_outputs=False)
        except PtekitError:
            raise
        except Exception as error:
            raise UsageError(
                f"the model does not run on calibration call {number}: {first_line(error)}"
            ) from error


def _observed_input(layer: Layer) -> Node:
    """Returns the tensor whose statistics stand for a layer's input.

    A decoder's head gets only the last row, but another call might give it any of the others, so the tensor
    before such a slice is observed.
    """
    x = layer.input
    if layer.kind is LayerKind.LINEAR and aten_op(x) is aten.slice.Tensor and not programs.is_static(x):
        rank = x.meta["val"].dim()
        return first_input(x) if arguments(x)["dim"] % rank < rank - 1 else x
    return x


def _products(vectors: torch.Tensor, for_feedback: bool) -> torch.Tensor:
    is_full_matrix = for_feedback and vectors.shape[1] <= _LONGEST_FOR_FEEDBACK
    return vectors.T @ vectors if is_full_matrix else vectors.square().sum(0)


def _accumulated(earlier: InputMoments | None, products: torch.Tensor, spill: Spill | None) -> InputMoments:
    """Adds one sample's products to the moments of the earlier ones, in place."""
    if earlier is None:
        return InputMoments(spill.moved(products) if spill else products)
    release_pages(earlier.products.add_(products))
    return earlier


def _input_vectors(layer: Layer, x: torch.Tensor) -> torch.Tensor:
    """Returns, as rows, the vectors by which a layer multiplies the rows of its weight."""
    if not layer.is_convolution:
        return x.reshape(-1, x.shape[-1])
    args = arguments(layer.call)
    window = layer.weight.meta["val"].shape[2:]
    rank = len(window)

    def per_axis(name: str) -> list[int]:
        # Padding that is given as "same" or "valid" is ignored.
        values = [0] if isinstance(args[name], str) else list(args[name])
        return values * (rank // len(values))

    # An unbatched input gets a batch axis.
    x = x.reshape(-1, *x.shape[-1 - rank :])
    dilations = per_axis("dilation")
    spans = [dilation * (size - 1) + 1 for size, dilation in zip(window, dilations, strict=True)]
    margins = [
        max(pad, span - size) for pad, span, size in zip(per_axis("padding"), spans, x.shape[2:], strict=True)
    ]
    x = F.pad(x, [side for margin in reversed(margins) for side in (margin, margin)])
    for axis, (span, stride, dilation) in enumerate(zip(spans, per_axis("stride"), dilations, strict=True)):
        x = x.unfold(2 + axis, span, stride)[..., ::dilation]
    windows = x.movedim(1, 1 + rank)
    positions = windows.shape[: 1 + rank]
    # The step is odd, so that it does not keep to the same columns of an image of even width.
    step = (positions.numel() // _MOST_WINDOWS) | 1
    chosen = torch.arange(0, positions.numel(), step)
    return windows[torch.unravel_index(chosen, positions)].reshape(len(chosen) * layer.groups, -1)
