"""Follows a recipe: gives each layer of a program a small weight."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.encodings.layers import Layer, LayerKind, layer_of, layer_reading, weight_name
from ptekit.exir_ext.encodings.operators import add_small_weight, packed_in, round_to_grid
from ptekit.exir_ext.encodings.packed import BITS, Packed
from ptekit.exir_ext.errors import PtekitError, UsageError
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, set_arguments
from ptekit.exir_ext.graph.provenance import module_path
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.exir_ext.partition.findings import StoredWeight
from ptekit.exir_ext.partition.lists import listed_module
from ptekit.exir_ext.quantization.calibration import Observations, Sample, observe
from ptekit.exir_ext.quantization.choice import Choice, Encodings, Use, choose
from ptekit.exir_ext.quantization.recipe import Recipe
from ptekit.exir_ext.quantization.rounding import InputMoments, quantize, relative_error
from ptekit.exir_ext.transforms import drop_dead_code

# A constant from this size up is listed even if no layer reads it.
_WORTH_LISTING = 2**16


@dataclass(frozen=True)
class Compression:
    weights: list[StoredWeight]
    # Of all that was made. It tells whether a second run has come to the same numbers.
    digest: str


def compress(
    methods: Mapping[str, ExportedProgram],
    recipe: Recipe,
    encodings: Encodings,
    samples: Mapping[str, Sequence[Sample]],
) -> Compression:
    """In place, for functional programs. A weight that arrives as integers stays as it is."""
    if recipe.activations == "int8" and not samples:
        raise UsageError("activations=int8 takes their ranges from sample inputs: give calibration too")
    editors = {name: Editor(program) for name, program in methods.items()}
    uses = {name: _uses(editor) for name, editor in editors.items()}
    tied, seen = defaultdict(list), Observations()
    for use in (use for found in uses.values() for use in found):
        tied[use.identity].append(use)
    _check_modules(recipe, [use.layer for found in tied.values() for use in found])
    for found in tied.values():
        _check_finite(found[0])
    choices = dict(zip(tied, choose(list(tied.values()), recipe, encodings), strict=True))
    for name, calls in samples.items():
        layers = [use.layer for use in uses[name] if BITS[choices[use.identity].encoding] <= 8]
        observed = observe(methods[name], layers, calls if layers else [], recipe.error_feedback)
        seen = Observations(seen.moments | observed.moments, seen.ranges | observed.ranges)
    digest, weights = hashlib.sha256(), []
    for number, found in enumerate(tied.values(), start=1):
        announce(f"quantizing weight {number} of {len(tied)}")
        choice = choices[found[0].identity]
        packed = _packed(found, choice, seen)
        weights.append(_listing(found, packed, choice.note))
        if packed is None:
            continue
        for part in filter(torch.is_tensor, packed.parts):
            digest.update(part.numpy().data)
        for use in found:
            _substitute(use, packed)
            if recipe.activations == "int8" and use.layer.kind is LayerKind.CONVOLUTION:
                digest.update(repr(_round_input(use, seen)).encode())
    for editor in editors.values():
        editor.commit()
        weights += _other_constants(drop_dead_code(editor.program))
    return Compression(list(dict.fromkeys(weights)), digest.hexdigest())


def _uses(editor: Editor) -> list[Use]:
    uses = []
    for layer in filter(None, map(layer_of, editor.graph.nodes)):
        weight = editor.viewed_constant(layer.weight)
        if (packed := packed_in(layer.weight, editor.constants)) and packed.bits == 16:
            weight = packed.values.view(packed.shape)
            weight = weight.transpose(0, 1) if packed.is_transposed else weight
        if weight is not None and weight.dtype != torch.float64:
            name = weight_name(layer.weight, editor.input_specs)
            uses.append(Use(editor, layer, name, weight.detach().transpose(0, int(layer.is_transposed))))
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


def _packed(uses: Sequence[Use], choice: Choice, seen: Observations) -> Packed | None:
    rows, bits = uses[0].rows, BITS[choice.encoding]
    if bits >= 16:
        return Packed.of_halves(rows) if bits == 16 else None
    found = [seen.moments.pop(use.layer.call, None) for use in uses]
    # A table's rows are read as they are, so no weight of it may make up for another.
    is_read_whole = any(use.layer.kind is LayerKind.TABLE for use in uses)
    products = [each.squares if is_read_whole else each.products for each in found if each]
    moments = InputMoments(sum(products[1:], products[0])) if products else None
    values, scales = quantize(rows, bits, choice.group, moments)
    return Packed(values, scales, None, tuple(rows.shape))


def _listing(uses: Sequence[Use], packed: Packed | None, note: str) -> StoredWeight:
    use, modules = uses[0], tuple(dict.fromkeys(module_path(use.layer.call) for use in uses))
    if packed is None:
        return StoredWeight(use.name, modules, dtype_name(use.rows.dtype), use.rows.nbytes, 0.0, note)
    error = float(f"{relative_error(packed, use.rows):.3g}")
    return StoredWeight(use.name, modules, packed.encoding, packed.bytes, error, note)


def _substitute(use: Use, packed: Packed) -> None:
    editor, layer, old = use.editor, use.layer, use.layer.weight
    own = replace(packed, is_transposed=layer.is_transposed)
    changes = {layer.weight_name: add_small_weight(editor, layer.call, own, old.meta["val"].dtype)}
    bias = editor.constants.get(arguments(layer.call)["bias"]) if layer.is_convolution else None
    # A runtime may take a convolution's bias only in its weight's dtype.
    if packed.bits == 16 and bias is not None and _is_kept_by_half(bias):
        changes["bias"] = editor.add_constant(bias.detach().half().to(bias.dtype), f"{layer.call.name}_bias")
    set_arguments(layer.call, **changes)


def _is_kept_by_half(bias: torch.Tensor) -> bool:
    """Each element may be all that its channel gives, so each must keep 8 bits at the least."""
    return torch.allclose(bias.half().float(), bias.float(), rtol=2**-8, atol=0)


def _round_input(use: Use, seen: Observations) -> tuple[float, int] | None:
    """To the int8 grid that covers all that calibration gave it."""
    low, high = seen.ranges.get(use.layer.call, (0, 0))
    if low == high or use.layer.input.meta["val"].dtype != torch.float32:
        return None
    scale = float(torch.tensor((high - low) / 255))
    zero = -128 - round(low / scale)
    rounded = use.editor.call(use.layer.call, round_to_grid, use.layer.input, scale, zero, -128, 127)
    set_arguments(use.layer.call, input=rounded)
    return scale, zero


def _other_constants(program: ExportedProgram) -> list[StoredWeight]:
    editor = Editor(program)

    def is_listed(node: Node) -> bool:
        return any(packed_in(user, editor.constants) or layer_reading(node, user) for user in node.users)

    return [
        StoredWeight(
            weight_name(node, editor.input_specs),
            tuple(dict.fromkeys(map(module_path, node.users))),
            dtype_name(value.dtype),
            value.nbytes,
            0.0,
            "it is no weight of a linear layer, a convolution or an embedding",
        )
        for node, value in editor.constants.items()
        if value.nbytes >= _WORTH_LISTING and value.is_floating_point() and not is_listed(node)
    ]
