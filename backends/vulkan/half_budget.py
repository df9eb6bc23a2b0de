"""For `force_fp16`: learns from sample inputs which calls must stay float32."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ptekit.backends.vulkan.half_bounds import MASK, may_overflow, weight_rows
from ptekit.backends.vulkan.ops.lowering import keep_in_float32
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.exir_ext.encodings.layers import Layer, LayerKind, layer_of
from ptekit.exir_ext.encodings.operators import packed_in
from ptekit.exir_ext.encodings.packed import channel_peaks, fits_half
from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.evaluation import evaluate
from ptekit.exir_ext.graph.operators import family
from ptekit.exir_ext.partition.lists import listed_module
from ptekit.exir_ext.quantization.calibration import Sample, watch_each
from ptekit.exir_ext.transforms.float_flow import float_inputs, floats_before

# How many times as far as its samples a later input may go: after calibration, and after the example alone.
_CALIBRATED_MARGIN = 2
_EXAMPLE_MARGIN = 16
_SAMPLES_FOR_THE_SEARCH = 4
# On the example alone, the search keeps calls in so many steps, since each trial runs the whole model.
_STEPS_FOR_THE_EXAMPLE = 32
_EPSILON = 2.0**-11
_HALF = torch.finfo(torch.float16)
_UNCHECKED = "so force_fp16 may overflow: give calibration inputs"


def keep_within_budget(
    program: ExportedProgram, options: VulkanOptions, samples: Sequence[Sample]
) -> list[str] | None:
    """Marks what would overflow, and then the most harmful calls, until the error is within the budget.

    With no samples, the program's example inputs stand in for them. It returns warnings.
    """
    if not options.force_fp16:
        return None
    kept = _keep(_with_tiny_outputs(program), "some of its weights are too small for float16")
    large = may_overflow(program)
    readers = [user for node in large for user in node.users]
    kept |= _keep([*large, *readers], "by its weights, some input could take it beyond float16's range")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if samples:
            return _follow_samples(program, options, samples, kept, is_example=False)
        if program.example_inputs is None:
            return [f"the program has no example inputs, {_UNCHECKED}"]
        try:
            example = tree_leaves(program.example_inputs)
            return _follow_samples(program, options, [example], kept, is_example=True)
        except UsageError as error:
            return [f"the example inputs do not run ({first_line(error.__cause__ or error)}), {_UNCHECKED}"]


def _keep(nodes: Iterable[Node], reason: str) -> set[Node]:
    kept = set(nodes)
    for node in kept:
        keep_in_float32(node, reason)
    return kept


def _follow_samples(
    program: ExportedProgram,
    options: VulkanOptions,
    samples: Sequence[Sample],
    kept: set[Node],
    *,
    is_example: bool,
) -> list[str]:
    where = "on the example" if is_example else "in calibration"
    varying = programs.varying_nodes(program)
    calls = [
        node for node in program.graph.nodes if node in varying and node.op != "output" and _is_float32(node)
    ]
    overflowing = _overflowing(program, samples, _EXAMPLE_MARGIN if is_example else _CALIBRATED_MARGIN)
    kept = kept | _keep(overflowing, f"{where} it has values near float16's largest, or beyond")
    kept |= {node for node in calls if listed_module(node, options.float32_modules)}
    trial = _Trial(program, samples[:: -(-len(samples) // _SAMPLES_FOR_THE_SEARCH)], calls)
    if trial.error(kept) <= options.fp16_error_budget:
        return []
    ranked = sorted((node for node in calls if node not in kept), key=trial.harms().__getitem__, reverse=True)

    def is_enough(count: int) -> bool:
        return trial.error(kept.union(ranked[:count])) <= options.fp16_error_budget

    step = max(len(ranked) // _STEPS_FOR_THE_EXAMPLE, 1) if is_example else 1
    count = step * bisect_left(range(0, len(ranked), step), True, key=is_enough)
    _keep(ranked[:count], f"{where} it loses too much for an error of {options.fp16_error_budget:g}")
    if count < len(ranked):
        return []
    return ["force_fp16 is within fp16_error_budget only with every call in float32"]


def _is_float32(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.float32


def _overflowing(program: ExportedProgram, samples: Sequence[Sample], margin: float) -> set[Node]:
    """The calls whose values come within the margin of float16's largest, and those that read them."""
    found = set[Node]()
    constants = programs.constants(program)
    inputs = {node for node in program.graph.nodes if node.op == "placeholder" and node not in constants}

    def watch(node: Node, value: Any) -> Any:
        if not _is_float32(node):
            return value
        # A constant will never be larger. An input may be a mask, of which the backend knows nothing.
        lowest = _HALF.max if node in constants else _HALF.max / margin
        highest = torch.inf if node in inputs else MASK
        if ((sizes := value.abs()).gt(lowest) & sizes.lt(highest)).any():
            found.update((node, *node.users))
        return value

    watch_each(program, samples, watch)
    return found


def _with_tiny_outputs(program: ExportedProgram) -> list[Node]:
    """The last layers, and the calls after them, whose constants would give some outputs too few digits.

    The error budget misses those beside larger outputs. Further in, a tiny channel is mostly a dead one.
    """
    editor = Editor(program)
    last_calls = floats_before([program.graph.output_node()], {}, lambda node: not layer_of(node))
    reads = (read for node in (*last_calls, program.graph.output_node()) for read in node.all_input_nodes)
    last_layers = filter(None, map(layer_of, set(reads)))

    def has_tiny_rows(layer: Layer) -> bool:
        packed = packed_in(layer.weight, editor.constants)
        if packed and packed.scales is not None:
            # Below float16's normal range a scale still has as many digits as the integers, for a while.
            return not fits_half(channel_peaks(packed.scales, 0) * 2**3)
        return not all(fits_half(channel_peaks(rows, 0)) for rows in weight_rows(editor, layer))

    def has_tiny_factors(node: Node) -> bool:
        constants = (editor.constants[read] for read in float_inputs(node) if read in editor.constants)
        return family(node) == "mul" and not all(fits_half(values.abs()) for values in constants)

    return [
        *(layer.call for layer in filter(has_tiny_rows, last_layers)),
        *filter(has_tiny_factors, last_calls),
    ]


class _Trial:
    """Runs the program with float16's rounding. It keeps less in float32 than the backend will."""

    def __init__(self, program: ExportedProgram, samples: Sequence[Sample], calls: Collection[Node]) -> None:
        self._program, self._samples, self._calls = program, samples, set(calls)
        self._exact = [evaluate(program, sample) for sample in samples]
        constants = programs.constants(program)
        # The int4 kernel sums in float16, which loses with the root of the number of terms.
        self._sum_losses = {
            layer.call: _EPSILON * packed.shape[1] ** 0.5 / 2
            for layer in filter(None, map(layer_of, calls))
            if layer.kind is LayerKind.LINEAR
            and (packed := packed_in(layer.weight, constants))
            and packed.bits == 4
        }

    def error(self, kept: Collection[Node]) -> float:
        """The largest difference in any output, over that output's largest value."""
        generator = torch.Generator().manual_seed(0)

        def rounded(node: Node, value: Any) -> Any:
            stays = (
                node in kept
                if node in self._calls and node.op != "placeholder"
                else any(user in kept for user in node.users)
            )
            if stays or not _is_float32(node):
                return value
            if loss := self._sum_losses.get(node):
                value = value + torch.randn(value.shape, generator=generator) * value.abs().mean() * loss
            halved = _toward_zero(value) if node in self._calls else value.half().float()
            return halved.where(value.abs() < MASK, value)

        errors = [
            float((other - exact).where(exact.abs() < MASK, 0).nan_to_num(torch.inf).abs().max())
            / _largest(exact)
            for sample, results in zip(self._samples, self._exact, strict=True)
            for exact, other in zip(results, evaluate(self._program, sample, rounded), strict=True)
            if _has_floats(exact) and other.shape == exact.shape
        ]
        return max(errors, default=0.0)

    def harms(self) -> dict[Node, float]:
        """The square of what a relative error in each result does to the outputs, by their gradient."""
        harms: dict[Node, float] = defaultdict(float)
        handle, generator = torch.ones((), requires_grad=True), torch.Generator().manual_seed(0)

        def tracked(node: Node, value: Any) -> Any:
            if node not in self._calls:
                return value

            def add_harm(gradient: torch.Tensor) -> None:
                # Below its normal range, float16 loses as much as it does at the start of that range.
                sizes = value.detach().sign() * value.detach().abs().clamp(min=_HALF.tiny)
                effects = (gradient * sizes).nan_to_num(0, 0, 0).double()
                # Rounding toward zero errs alike in every element, besides the noise.
                noise = float(effects.square().sum()) * (1 + (self._sum_losses.get(node, 0) / _EPSILON) ** 2)
                harms[node] += noise + float(effects.sum()) ** 2

            (result := value * handle).register_hook(add_harm)
            return result

        for sample in self._samples:
            results = evaluate(self._program, sample, tracked, with_gradients=True)
            outputs = [x for x in results if _has_floats(x) and x.requires_grad]
            directions = [
                torch.randn(x.shape, generator=generator).to(x.dtype) / _largest(x) for x in outputs
            ]
            # An operator may have no gradient. The calls before it are then ranked in their order.
            with suppress(RuntimeError):
                torch.autograd.grad(outputs, [handle], directions, allow_unused=True)
        return harms


def _toward_zero(x: torch.Tensor) -> torch.Tensor:
    """Vulkan lets a driver round so when it stores a float16."""
    return (x.view(torch.int32) & -(1 << 13)).view(torch.float32).half().float()


def _has_floats(x: Any) -> bool:
    return torch.is_tensor(x) and x.is_floating_point() and x.numel() > 0


def _largest(x: torch.Tensor) -> float:
    return float(x.detach().where(x.abs() < MASK, 0).abs().max()) or 1.0
