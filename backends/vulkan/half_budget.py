"""For `force_fp16`: learns from sample inputs which calls must stay float32."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.backends.vulkan.ops.lowering import keep_in_float32
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.exir_ext.encodings.layers import Kind, layer_of
from ptekit.exir_ext.encodings.operators import packed_in
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.evaluation import evaluate
from ptekit.exir_ext.partition.lists import listed_module
from ptekit.exir_ext.quantization.calibration import Sample, watch_each

# Half of float16's largest, since later inputs may go further than the samples.
_OVERFLOWING = 2.0**15
# Beyond this a value is a mask's, which the backend keeps in float32 by itself.
_MASK = 1e30
_SAMPLES_FOR_THE_SEARCH = 4
_EPSILON = 2.0**-11


def keep_within_budget(
    program: ExportedProgram, options: VulkanOptions, samples: Sequence[Sample]
) -> list[str] | None:
    """Marks what would overflow, and then the most harmful calls, until the error is within the budget."""
    if not options.force_fp16:
        return None
    varying = programs.varying_nodes(program)
    calls = [
        node for node in program.graph.nodes if node in varying and node.op != "output" and _is_float32(node)
    ]
    overflowing = _overflowing(program, samples)
    for node in overflowing:
        keep_in_float32(node, "in calibration it has values near float16's largest, or beyond")
    kept = overflowing | {node for node in calls if listed_module(node, options.float32_modules)}
    trial = _Trial(program, samples[:: -(-len(samples) // _SAMPLES_FOR_THE_SEARCH)], calls)
    if trial.error(kept) <= options.fp16_error_budget:
        return []
    ranked = sorted((node for node in calls if node not in kept), key=trial.harms().__getitem__, reverse=True)

    def is_enough(count: int) -> bool:
        return trial.error(kept.union(ranked[:count])) <= options.fp16_error_budget

    count = bisect_left(range(len(ranked)), True, key=is_enough)
    for node in ranked[:count]:
        keep_in_float32(
            node, f"in calibration it loses too much for an error of {options.fp16_error_budget:g}"
        )
    return ["force_fp16 is within fp16_error_budget only with every call in float32"] * (count == len(ranked))


def _is_float32(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.float32


def _overflowing(program: ExportedProgram, samples: Sequence[Sample]) -> set[Node]:
    """The calls that give such values, and those that read them."""
    found = set[Node]()

    def watch(node: Node, value: Any) -> Any:
        if _is_float32(node) and ((sizes := value.abs()).gt(_OVERFLOWING) & sizes.lt(_MASK)).any():
            found.update((node, *node.users))
        return value

    watch_each(program, samples, watch)
    return found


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
            if layer.kind is Kind.LINEAR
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
            return halved.where(value.abs() < _MASK, value)

        errors = [
            float((other - exact).where(exact.abs() < _MASK, 0).nan_to_num(torch.inf).abs().max())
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
                effects = (gradient * value.detach()).nan_to_num(0, 0, 0).double()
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
            torch.autograd.grad(outputs, [handle], directions, allow_unused=True)
        return harms


def _toward_zero(x: torch.Tensor) -> torch.Tensor:
    """Vulkan lets a driver round so when it stores a float16."""
    return (x.view(torch.int32) & -(1 << 13)).view(torch.float32).half().float()


def _has_floats(x: Any) -> bool:
    return torch.is_tensor(x) and x.is_floating_point() and x.numel() > 0


def _largest(x: torch.Tensor) -> float:
    return float(x.detach().where(x.abs() < _MASK, 0).abs().max()) or 1.0
