"""Quantizes the weights of a program's layers, and the activations between them, as a recipe asks."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.encodings.int8_costs import Int8Call, Int8Costs
from ptekit.exir_ext.encodings.layers import Layer, LayerKind, layer_of, layer_using, weight_name
from ptekit.exir_ext.encodings.operators import add_quantized_weight, packed_in
from ptekit.exir_ext.encodings.packed import BITS, Packed, transposed_if
from ptekit.exir_ext.errors import PtekitError, UsageError
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, set_arguments
from ptekit.exir_ext.graph.provenance import module_path
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.exir_ext.partition.findings import StoredWeight
from ptekit.exir_ext.partition.lists import listed_module
from ptekit.exir_ext.quantization.activations import round_activations
from ptekit.exir_ext.quantization.calibration import Observations, Sample, observe
from ptekit.exir_ext.quantization.choice import Choice, Encodings, Use, choose, may_run_in_int8
from ptekit.exir_ext.quantization.int8_calls import choose_int8_calls
from ptekit.exir_ext.quantization.recipe import Recipe
from ptekit.exir_ext.quantization.rounding import InputMoments, quantize, relative_error
from ptekit.exir_ext.transforms import drop_dead_code

# A constant of at least this many bytes is listed in the report even if it is no layer's weight.
_WORTH_LISTING = 2**16


@dataclass(frozen=True)
class QuantizationResult:
    """The result of quantizing a program."""

    weights: list[StoredWeight]
    # A hash of all the quantized values. It tells whether a second run has come to the same numbers.
    digest: str
    # Whether any call runs on int8 activations.
    has_int8_calls: bool


def quantize_methods(
    methods: Mapping[str, ExportedProgram],
    recipe: Recipe,
    encodings: Encodings,
    samples: Mapping[str, Sequence[Sample]],
    int8_costs: Int8Costs,
) -> QuantizationResult:
    """Quantizes functional programs in place. A weight that is integers already stays as it is."""
    if recipe.activations == "int8" and not samples:
        raise UsageError("activations=int8 takes their ranges from sample inputs: give calibration too")
    editors = {name: Editor(program) for name, program in methods.items()}
    uses_by_method = {name: _weight_uses(editor) for name, editor in editors.items()}
    uses_by_weight = defaultdict(list)
    for use in chain.from_iterable(uses_by_method.values()):
        uses_by_weight[use.identity].append(use)
    weights = list(uses_by_weight.values())
    _check_modules(recipe, [use.layer for uses in weights for use in uses])
    for uses in weights:
        _check_finite(uses[0])

    int8_calls: dict[str, list[Int8Call]] = {name: [] for name in methods}
    if recipe.activations == "int8":
        eligible = {
            use.layer.call for uses in weights if may_run_in_int8(uses, recipe, encodings) for use in uses
        }
        for name in filter(samples.get, methods):
            int8_calls[name] = choose_int8_calls(editors[name], eligible, int8_costs)
        in_int8 = {call.node for call in chain.from_iterable(int8_calls.values())}
        chosen = choose(weights, recipe, encodings, in_int8, int8_costs.prefers_fp16)
    else:
        chosen = choose(weights, recipe, encodings)
    choices = dict(zip(uses_by_weight, chosen, strict=True))

    observed = Observations()
    for name, calls in samples.items():
        layers = [use.layer for use in uses_by_method[name] if BITS[choices[use.identity].encoding] <= 8]
        tensors = {x for call in int8_calls[name] for x in (*call.inputs, call.result)}
        if layers or tensors:
            # Only `observed` may keep the moments, so that each is freed once its weight is done.
            observed.update(observe(methods[name], layers, calls, recipe.error_feedback, tensors))

    digest = hashlib.sha256()
    entries = []
    for number, uses in enumerate(weights, start=1):
        announce(f"quantizing weight {number} of {len(weights)}")
        choice = choices[uses[0].identity]
        packed = _quantized(uses, choice, observed)
        entries.append(_report_entry(uses, packed, choice.note))
        if packed is None:
            continue
        for part in filter(torch.is_tensor, packed.parts):
            digest.update(part.numpy().data)
        for use in uses:
            _replace_weight(use, packed)
    for name, editor in editors.items():
        if int8_calls[name]:
            grids = round_activations(editor, int8_calls[name], observed.ranges)
            digest.update(repr(grids).encode())
        editor.commit()
        entries += _other_constants(drop_dead_code(editor.program))
    return QuantizationResult(list(dict.fromkeys(entries)), digest.hexdigest(), any(int8_calls.values()))


def _weight_uses(editor: Editor) -> list[Use]:
    """Lists the layers whose weight is a float constant, or is stored in fp16."""
    uses = []
    for layer in filter(None, map(layer_of, editor.graph.nodes)):
        weight = editor.viewed_constant(layer.weight)
        packed = packed_in(layer.weight, editor.constants)
        if packed and packed.bits == 16:
            weight = transposed_if(packed.is_transposed, packed.values.view(packed.shape))
        if weight is not None and weight.dtype != torch.float64:
            name = weight_name(layer.weight, editor.input_specs)
            uses.append(Use(editor, layer, name, transposed_if(layer.is_transposed, weight.detach())))
    return uses


def _check_modules(recipe: Recipe, layers: Sequence[Layer]) -> None:
    for module in recipe.modules:
        if not any(listed_module(layer.call, [module]) for layer in layers):
            raise UsageError(
                f"module_encodings names {module!r}, and no layer with a float weight is in such a module"
            )


def _check_finite(use: Use) -> None:
    ends = [float(end) for end in (use.rows.amin(), use.rows.amax())]
    if not all(map(math.isfinite, ends)):
        kind = "NaN" if any(map(math.isnan, ends)) else "an infinity"
        raise PtekitError(f"cannot quantize the weight {use.name}: it holds {kind}")


def _quantized(uses: Sequence[Use], choice: Choice, observed: Observations) -> Packed | None:
    """Returns a weight in its chosen encoding, or None if it stays in float32."""
    rows = uses[0].rows
    bits = BITS[choice.encoding]
    if bits == 32:
        return None
    if bits == 16:
        return Packed.of_fp16(rows)
    per_use = [observed.moments.pop(use.layer.call, None) for use in uses]
    # An embedding's elements are used as they are, so none may make up for the error of another.
    is_embedding = any(use.layer.kind is LayerKind.EMBEDDING for use in uses)
    products = [moments.squares if is_embedding else moments.products for moments in per_use if moments]
    total = InputMoments(sum(products[1:], products[0])) if products else None
    values, scales = quantize(rows, bits, choice.group, total)
    return Packed(values, scales, zeros=None, shape=tuple(rows.shape))


def _report_entry(uses: Sequence[Use], packed: Packed | None, note: str) -> StoredWeight:
    modules = tuple(dict.fromkeys(module_path(use.layer.call) for use in uses))
    use = uses[0]
    if packed is None:
        return StoredWeight(use.name, modules, dtype_name(use.rows.dtype), use.rows.nbytes, 0.0, note)
    error = float(f"{relative_error(packed, use.rows):.3g}")
    return StoredWeight(use.name, modules, packed.encoding, packed.bytes, error, note)


def _replace_weight(use: Use, packed: Packed) -> None:
    editor = use.editor
    layer = use.layer
    oriented = replace(packed, is_transposed=layer.is_transposed)
    dtype = layer.weight.meta["val"].dtype
    changes = {layer.weight_name: add_quantized_weight(editor, layer.call, oriented, dtype)}
    bias = editor.constants.get(arguments(layer.call)["bias"]) if layer.is_convolution else None
    # A runtime may take a convolution's bias only in its weight's dtype.
    if packed.bits == 16 and bias is not None and _fits_fp16(bias):
        changes["bias"] = editor.add_constant(bias.detach().half().to(bias.dtype), f"{layer.call.name}_bias")
    set_arguments(layer.call, **changes)


def _fits_fp16(bias: torch.Tensor) -> bool:
    """Says whether each element keeps at least 8 bits in fp16, since it may be its channel's whole output."""
    return torch.allclose(bias.half().float(), bias.float(), rtol=2**-8, atol=0)


def _other_constants(program: ExportedProgram) -> list[StoredWeight]:
    """Returns entries for the large float constants that are no layer's weights."""
    editor = Editor(program)

    def is_listed(node: Node) -> bool:
        return any(packed_in(user, editor.constants) or layer_using(node, user) for user in node.users)

    return [
        StoredWeight(
            name=weight_name(node, editor.input_specs),
            modules=tuple(dict.fromkeys(map(module_path, node.users))),
            encoding=dtype_name(value.dtype),
            bytes=value.nbytes,
            error=0.0,
            note="it is no weight of a linear layer, a convolution or an embedding",
        )
        for node, value in editor.constants.items()
        if value.nbytes >= _WORTH_LISTING and value.is_floating_point() and not is_listed(node)
    ]
