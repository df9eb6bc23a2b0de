"""Chooses the calls that `force_fp16` must leave in float32, from the weights and from sample inputs."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ptekit.backends.vulkan.fp16.attention import AttentionSample, OperandRecorder, has_fp16_scores
from ptekit.backends.vulkan.fp16.bounds import MASK_MAGNITUDE, may_overflow, weight_rows
from ptekit.backends.vulkan.fp16.simulation import Fp16Simulation, is_float32
from ptekit.backends.vulkan.ops.lowering import keep_in_float32
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.exir_ext.encodings.layers import Layer, layer_of
from ptekit.exir_ext.encodings.operators import packed_in
from ptekit.exir_ext.encodings.packed import channel_peaks, fits_fp16
from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import family, first_input, is_getitem
from ptekit.exir_ext.graph.roles import Role, has_role
from ptekit.exir_ext.partition.lists import listed_module
from ptekit.exir_ext.quantization.calibration import Sample, watch_each
from ptekit.exir_ext.transforms.float_flow import float_inputs, floats_before

# How many times larger than on the samples a later input's values may be: with calibration inputs, and with
# the example alone.
_CALIBRATED_MARGIN = 2
_EXAMPLE_MARGIN = 16
_SAMPLES_FOR_THE_SEARCH = 4
# With the example alone, the search keeps calls in this many steps, since each trial runs the whole model.
_STEPS_FOR_THE_EXAMPLE = 32
_FP16 = torch.finfo(torch.float16)
_UNCHECKED = "so force_fp16 may overflow: give calibration inputs"


def keep_within_budget(
    program: ExportedProgram, options: VulkanOptions, samples: Sequence[Sample]
) -> list[str] | None:
    """Marks calls to stay float32, and returns warnings.

    It marks those that would overflow, and then the most sensitive ones until the error is within the budget.
    With no samples, it uses the program's example inputs.
    """
    if not options.force_fp16:
        return None
    kept = _keep_all(_with_tiny_outputs(program), "some of its weights are too small for float16")
    spectral = (node for node in program.graph.nodes if has_role(node, Role.FOURIER_TRANSFORM))
    kept |= _keep_all(spectral, "in float16, a Fourier transform's loud bins would drown its quiet ones")
    polar = (node for node in program.graph.nodes if has_role(node, Role.POLAR_FORM))
    kept |= _keep_all(polar, "in float16, the magnitude and the angle of a complex 0 would be NaN")
    large = may_overflow(program)
    users = [user for node in large for user in node.users]
    kept |= _keep_all([*large, *users], "by its weights, some input could take it beyond float16's range")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if samples:
            return _choose_from_samples(program, options, samples, kept, is_example=False)
        if program.example_inputs is None:
            return [f"the program has no example inputs, {_UNCHECKED}"]
        try:
            example = tree_leaves(program.example_inputs)
            return _choose_from_samples(program, options, [example], kept, is_example=True)
        except UsageError as error:
            return [f"the example inputs do not run ({first_line(error.__cause__ or error)}), {_UNCHECKED}"]


def _keep_all(nodes: Iterable[Node], reason: str, *, is_for_digits: bool = False) -> set[Node]:
    # A call with several results has one dtype for all of them.
    calls = {first_input(node) if is_getitem(node) else node for node in nodes}
    kept = calls | {user for call in calls for user in call.users if is_getitem(user)}
    for node in kept:
        keep_in_float32(node, reason, is_for_digits=is_for_digits)
    return kept


def _choose_from_samples(
    program: ExportedProgram,
    options: VulkanOptions,
    samples: Sequence[Sample],
    kept: set[Node],
    *,
    is_example: bool,
) -> list[str]:
    """Marks the calls that the samples show to need float32, besides those `kept`, and returns warnings."""
    where = "on the example" if is_example else "in calibration"
    varying = programs.varying_nodes(program)
    calls = [
        node for node in program.graph.nodes if node in varying and node.op != "output" and is_float32(node)
    ]
    overflowing = _overflowing(program, samples, _EXAMPLE_MARGIN if is_example else _CALIBRATED_MARGIN)
    kept = kept | _keep_all(overflowing, f"{where} it has values near float16's largest, or beyond")
    kept |= {node for node in calls if listed_module(node, options.float32_modules)}
    interval = math.ceil(len(samples) / _SAMPLES_FOR_THE_SEARCH)
    simulation = Fp16Simulation(program, samples[::interval], calls)
    if simulation.error(kept) <= options.fp16_error_budget:
        return []
    sensitivities = simulation.sensitivities()
    candidates = [node for node in calls if node not in kept]
    ranked = sorted(candidates, key=lambda node: sensitivities[node], reverse=True)

    def is_enough(count: int) -> bool:
        return simulation.error(kept.union(ranked[:count])) <= options.fp16_error_budget

    step = max(len(ranked) // _STEPS_FOR_THE_EXAMPLE, 1) if is_example else 1
    count = step * bisect_left(range(0, len(ranked), step), True, key=is_enough)
    reason = f"{where} it loses too much for an error of {options.fp16_error_budget:g}"
    _keep_all(ranked[:count], reason, is_for_digits=True)
    if count < len(ranked):
        return []
    return ["force_fp16 is within fp16_error_budget only with every call in float32"]


def _overflowing(program: ExportedProgram, samples: Sequence[Sample], margin: float) -> set[Node]:
    """Returns the calls whose values come within the margin of fp16's largest, and their users."""
    overflowing = set[Node]()
    constants = programs.constants(program)
    inputs = {node for node in program.graph.nodes if node.op == "placeholder" and node not in constants}

    operands = OperandRecorder()

    def watch(node: Node, value: Any) -> Any:
        operands.record(node, value)
        if not is_float32(node):
            return value
        if (
            has_fp16_scores(node)
            and AttentionSample.of(node, operands).largest_product() > _FP16.max / margin
        ):
            overflowing.add(node)
        # A constant will never be larger. An input may be a mask, of which the backend knows nothing.
        lowest = _FP16.max if node in constants else _FP16.max / margin
        highest = torch.inf if node in inputs else MASK_MAGNITUDE
        magnitudes = value.abs()
        if ((magnitudes > lowest) & (magnitudes < highest)).any():
            overflowing.update((node, *node.users))
        return value

    watch_each(program, samples, watch)
    return overflowing


def _with_tiny_outputs(program: ExportedProgram) -> list[Node]:
    """Returns the last layers, and the calls after them, whose constants are partly too small for fp16.

    The error budget misses a tiny output beside larger ones. Further in, a tiny channel is mostly a dead one.
    """
    editor = Editor(program)
    last_calls = floats_before([program.graph.output_node()], {}, lambda node: not layer_of(node))
    users = (*last_calls, program.graph.output_node())
    producers = {producer for user in users for producer in user.all_input_nodes}
    last_layers = filter(None, map(layer_of, producers))

    def has_tiny_rows(layer: Layer) -> bool:
        packed = packed_in(layer.weight, editor.constants)
        if packed and packed.scales is not None:
            # A scale a little below fp16's normal range still has as much precision as the integers.
            return not fits_fp16(channel_peaks(packed.scales, 0) * 2**3)
        return not all(fits_fp16(channel_peaks(rows, 0)) for rows in weight_rows(editor, layer))

    def has_tiny_factors(node: Node) -> bool:
        constants = (editor.constants[read] for read in float_inputs(node) if read in editor.constants)
        return family(node) == "mul" and not all(fits_fp16(values.abs()) for values in constants)

    return [
        *(layer.call for layer in filter(has_tiny_rows, last_layers)),
        *filter(has_tiny_factors, last_calls),
    ]
