"""Runs a program with fp16's rounding, to measure its error and to find the calls that cause it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.backends.vulkan.fp16.attention import AttentionSample, OperandRecorder, has_fp16_scores
from ptekit.backends.vulkan.fp16.bounds import MASK_MAGNITUDE
from ptekit.exir_ext.decoder_operators import EAGER_FUNCTIONS, attend
from ptekit.exir_ext.encodings.layers import LayerKind, layer_of
from ptekit.exir_ext.encodings.operators import packed_in
from ptekit.exir_ext.encodings.packed import Packed
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.evaluation import evaluate
from ptekit.exir_ext.graph.operators import aten, aten_op
from ptekit.exir_ext.quantization.calibration import Sample

_FP16_EPSILON = 2.0**-11
_FP16 = torch.finfo(torch.float16)


def is_float32(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.float32


class Fp16Simulation:
    """Runs the program with fp16's rounding. It keeps less in float32 than the backend will."""

    def __init__(self, program: ExportedProgram, samples: Sequence[Sample], calls: Collection[Node]) -> None:
        self._program = program
        self._samples = samples
        self._calls = set(calls)
        # The relative error of each call that sums in fp16.
        self._accumulation_errors: dict[Node, float] = {}
        # The quantized weights that change when their scales become fp16, as they are then.
        self._rounded_weights: dict[Node, Packed] = {}
        self._exact = [self._run_exactly(sample) for sample in samples]
        constants = programs.constants(program)
        for layer in filter(None, map(layer_of, calls)):
            packed = packed_in(layer.weight, constants)
            if not packed or packed.scales is None or layer.is_convolution:
                continue
            if layer.kind is not LayerKind.EMBEDDING and packed.bits == 4:
                self._accumulation_errors[layer.call] = error_of_sum(packed.shape[1])
            fp16_scales = packed.scales.half().float()
            if not fp16_scales.equal(packed.scales):
                self._rounded_weights[layer.weight] = replace(packed, scales=fp16_scales)

    def _run_exactly(self, sample: Sample) -> list[Any]:
        """Returns a sample's outputs in float32, and measures what attention would lose on it in fp16."""
        operands = OperandRecorder()

        def watch(node: Node, value: Any) -> Any:
            if aten_op(node) is attend:
                attention = AttentionSample.of(node, operands)
                error = error_of_sum(attention.keys.shape[1])
                if has_fp16_scores(node):
                    error += attention.error_from_scores()
                self._accumulation_errors[node] = max(error, self._accumulation_errors.get(node, 0))
            return operands.record(node, value)

        return evaluate(self._program, sample, watch)

    def error(self, kept: Collection[Node]) -> float:
        """Returns the largest error in any output, relative to that output's largest magnitude."""
        generator = torch.Generator().manual_seed(0)

        def rounded(node: Node, value: Any) -> Any:
            if node in self._calls and node.op != "placeholder":
                stays_float32 = node in kept
            else:
                stays_float32 = any(user in kept for user in node.users)
            if stays_float32 or not is_float32(node):
                return value
            if weight := self._rounded_weights.get(node):
                value = weight.decode()
            if loss := self._accumulation_errors.get(node):
                value = value + torch.randn(value.shape, generator=generator) * value.abs().mean() * loss
            in_fp16 = round_toward_zero(value) if node in self._calls else value.half().float()
            return in_fp16.where(value.abs() < MASK_MAGNITUDE, value)

        errors = []
        for sample, exact_outputs in zip(self._samples, self._exact, strict=True):
            outputs = evaluate(self._program, sample, rounded)
            for exact, output in zip(exact_outputs, outputs, strict=True):
                if _has_floats(exact) and output.shape == exact.shape:
                    difference = (output - exact).where(exact.abs() < MASK_MAGNITUDE, 0).nan_to_num(torch.inf)
                    errors.append(float(difference.abs().max()) / _largest_magnitude(exact))
        return max(errors, default=0.0)

    def sensitivities(self) -> dict[Node, float]:
        """Returns, for each call, the squared effect on the outputs of a relative error in its result.

        The effect is estimated from the gradient of a random projection of the outputs.
        """
        sensitivities: dict[Node, float] = defaultdict(float)
        # Multiplying each result by this 1 puts it into the autograd graph.
        handle = torch.ones((), requires_grad=True)
        generator = torch.Generator().manual_seed(0)

        operands = OperandRecorder()

        def watch(node: Node, value: Any) -> Any:
            if function := EAGER_FUNCTIONS.get(aten_op(node)):
                value = function(*operands.arguments_of(node))
            return operands.record(node, tracked(node, value))

        def tracked(node: Node, value: Any) -> Any:
            if node not in self._calls:
                return value

            def accumulate(gradient: torch.Tensor) -> None:
                # Below its normal range, float16 loses as much as it does at the start of that range.
                sizes = value.detach().sign() * value.detach().abs().clamp(min=_FP16.tiny)
                if aten_op(node) is aten.embedding.default:
                    # A lookup loses only what its table does, which is nothing for most 16-bit checkpoints.
                    sizes = (value.half().float() - value).detach() / _FP16_EPSILON
                effects = (gradient * sizes).nan_to_num(0, 0, 0).double()
                accumulation = self._accumulation_errors.get(node, 0) / _FP16_EPSILON
                noise = float(effects.square().sum()) * (1 + accumulation**2)
                # Rounding toward zero also errs in the same direction in every element.
                sensitivities[node] += noise + float(effects.sum()) ** 2

            result = value * handle
            result.register_hook(accumulate)
            return result

        for sample in self._samples:
            results = evaluate(self._program, sample, watch, with_gradients=True)
            outputs = [x for x in results if _has_floats(x) and x.requires_grad]
            directions = [
                torch.randn(x.shape, generator=generator).to(x.dtype) / _largest_magnitude(x) for x in outputs
            ]
            # An operator may have no gradient. The calls before it are then ranked in their order.
            with suppress(RuntimeError):
                torch.autograd.grad(outputs, [handle], directions, allow_unused=True)
        return sensitivities


def error_of_sum(terms: int) -> float:
    """Returns the relative error of a sum in fp16, which grows as the root of the number of terms."""
    return _FP16_EPSILON * terms**0.5 / 2


def round_toward_zero(x: torch.Tensor) -> torch.Tensor:
    """Rounds to fp16 toward zero, as Vulkan allows a driver to do when it stores one."""
    # The mantissa of an fp16 is 13 bits shorter than that of a float32.
    return (x.view(torch.int32) & -(1 << 13)).view(torch.float32).half().float()


def _has_floats(x: Any) -> bool:
    return torch.is_tensor(x) and x.is_floating_point() and x.numel() > 0


def _largest_magnitude(x: torch.Tensor) -> float:
    return float(x.detach().where(x.abs() < MASK_MAGNITUDE, 0).abs().max()) or 1.0
