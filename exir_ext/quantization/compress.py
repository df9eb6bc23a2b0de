"""Quantizes the weights of a program's layers, and the activations between them, as a recipe asks."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate, chain

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.channels import advance, announce
from ptekit.exir_ext.chunks import chunks
from ptekit.exir_ext.encodings.call_grids import mark_calibrated
from ptekit.exir_ext.encodings.int8_costs import Int8Call, Int8Costs
from ptekit.exir_ext.encodings.layers import Layer, LayerKind, layer_of, layer_using, weight_name
from ptekit.exir_ext.encodings.operators import add_quantized_weight, packed_in
from ptekit.exir_ext.encodings.packed import BITS, Packed, transposed_if
from ptekit.exir_ext.errors import PtekitError, UsageError
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, set_arguments
from ptekit.exir_ext.graph.provenance import module_path
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.exir_ext.offload.lazy_tensor import LazyTensor
from ptekit.exir_ext.offload.mapped_files import Spill, release_spilled_pages
from ptekit.exir_ext.offload.row_cache import forget_rows
from ptekit.exir_ext.partition.findings import StoredWeight
from ptekit.exir_ext.partition.lists import listed_module
from ptekit.exir_ext.quantization.activations import round_activations
from ptekit.exir_ext.quantization.calibration import Observations, Sample, observe, require_variety
from ptekit.exir_ext.quantization.choice import Choice, Encodings, Use, choose, may_run_in_int8
from ptekit.exir_ext.quantization.int8_calls import choose_int8_calls, int8_candidates
from ptekit.exir_ext.quantization.plan import Division, PrecisionPlan, divide
from ptekit.exir_ext.quantization.recipe import Recipe
from ptekit.exir_ext.quantization.rounding import InputMoments, Rounded, quantize, round_to_fp16
from ptekit.exir_ext.threads import single_threaded_operators
from ptekit.exir_ext.transforms import drop_dead_code

# A constant of at least this many bytes is listed in the report even if it is no layer's weight.
_WORTH_LISTING = 2**16
# In a plan, a longer row in int8 gets no error feedback, which takes cubic time and gains it little.
_LONGEST_FOR_INT8_FEEDBACK = 1152
_ELEMENTS_CHECKED_AT_ONCE = 2**22

# A weight in its chosen encoding, or None if it stays in float32, with the choice's note.
_Stored = tuple[Rounded | None, str]


@dataclass(frozen=True)
class QuantizationResult:
    """The result of quantizing a program."""

    weights: list[StoredWeight]
    # A hash of all the quantized values. It tells whether a second run has come to the same numbers.
    digest: str
    # Whether any call runs on int8 activations.
    has_int8_calls: bool


def check_quantizable(methods: Mapping[str, ExportedProgram], recipe: Recipe) -> None:
    """Refuses a recipe that names a module with no layer, and a weight that is not finite."""
    uses = [use for program in methods.values() for use in _weight_uses(Editor(program))]
    _check_modules(recipe, [use.layer for use in uses])
    for use in uses:
        _check_finite(use)


def quantize_methods(
    methods: Mapping[str, ExportedProgram],
    recipe: Recipe,
    encodings: Encodings,
    samples: Mapping[str, Sequence[Sample]],
    int8_costs: Int8Costs,
) -> QuantizationResult:
    """Quantizes functional programs in place. A weight that is integers already stays as it is."""
    quantizer = Quantizer(methods, int8_costs)
    if recipe.plan:
        return _follow_plan(quantizer, recipe, recipe.plan, samples)
    weights = quantizer.weights
    int8_calls: dict[str, list[Int8Call]] = {}
    if recipe.activations == "int8":
        if not samples:
            raise UsageError("activations=int8 takes their ranges from sample inputs: give calibration too")
        eligible = {
            use.layer.call for uses in weights if may_run_in_int8(uses, recipe, encodings) for use in uses
        }
        for name in filter(samples.get, methods):
            require_variety(name, samples[name])
            int8_calls[name] = choose_int8_calls(quantizer.editors[name], eligible, int8_costs)
        in_int8 = {call.node for call in chain.from_iterable(int8_calls.values())}
        choices = choose(weights, recipe, encodings, in_int8, int8_costs.prefers_fp16)
    else:
        choices = choose(weights, recipe, encodings)
    in_integers = [uses for uses, choice in zip(weights, choices, strict=True) if BITS[choice.encoding] <= 8]
    # The last bits of some operators depend on their number of threads. Error feedback needs them for speed.
    with nullcontext() if recipe.error_feedback else single_threaded_operators():
        quantizer.calibrate(samples, in_integers, int8_calls, lambda _: recipe.error_feedback)
        try:
            return quantizer.apply(_with_progress(quantizer.packed_as(choices, _pack), weights), int8_calls)
        finally:
            advance(None)


def _with_progress(stored: Iterable[_Stored], weights: Sequence[Sequence[Use]]) -> Iterator[_Stored]:
    """Passes the quantized weights on, and reports the share of all elements that is done."""
    counts = [uses[0].rows.numel() for uses in weights]
    advance(0.0)
    for each, done in zip(stored, accumulate(counts), strict=True):
        yield each
        advance(done / sum(counts))


def _follow_plan(
    quantizer: "Quantizer", recipe: Recipe, plan: PrecisionPlan, samples: Mapping[str, Sequence[Sample]]
) -> QuantizationResult:
    """Repeats what `auto` chose, as far as the plan fits the methods and there are samples for it."""
    choices = [Choice(*encoding) for encoding in plan.encodings]
    if len(choices) != len(quantizer.weights):
        choices = [Choice("float32", None)] * len(quantizer.weights)
    divisions = {name: divide(calls) for name, calls in samples.items() if calls}
    int8_calls = {name: calls for name, calls in quantizer.int8_calls_in(plan).items() if name in divisions}
    with single_threaded_operators():
        quantizer.calibrate_for_any_plan(divisions, recipe)
        return quantizer.apply(quantizer.packed_as(choices, pack_for_a_plan), int8_calls)


class Quantizer:
    """Functional programs with their float weights, and the steps that quantize them in place.

    Attributes:
        weights: the uses of each weight, in the order of their first.
        observed: what calibration has gathered.
    """

    def __init__(self, methods: Mapping[str, ExportedProgram], int8_costs: Int8Costs) -> None:
        self.methods = methods
        self.editors = {name: Editor(program) for name, program in methods.items()}
        uses_by_weight = defaultdict(list)
        for use in chain.from_iterable(map(_weight_uses, self.editors.values())):
            uses_by_weight[use.identity].append(use)
        self.weights: list[list[Use]] = list(uses_by_weight.values())
        self.observed = Observations()
        # If the float weights are in a checkpoint, then what is computed from them waits on disk too.
        is_lazy = any(isinstance(uses[0].rows, LazyTensor) for uses in self.weights)
        self._spill = Spill() if is_lazy else None
        self._is_integer_only = int8_costs.is_integer_only
        # These are found before any edit, since a plan knows them by position.
        layers = {use.layer.call for uses in self.weights for use in uses}
        self.int8_candidates = {
            name: int8_candidates(each, layers, int8_costs.is_integer_only)
            for name, each in self.editors.items()
        }

    def int8_calls_in(self, plan: PrecisionPlan) -> dict[str, list[Int8Call]]:
        chosen = set(plan.int8_calls)
        return {
            name: [call for position, call in enumerate(calls) if (name, position) in chosen]
            for name, calls in self.int8_candidates.items()
        }

    def calibrate(
        self,
        samples: Mapping[str, Sequence[Sample]],
        weights: Iterable[Sequence[Use]],
        int8_calls: Mapping[str, Sequence[Int8Call]],
        for_feedback: Callable[[Layer], bool],
    ) -> None:
        """Observes the inputs of the layers with these weights, and the ranges of these calls' tensors."""
        uses = list(chain.from_iterable(weights))
        for name in filter(samples.__contains__, self.methods):
            calls = samples[name]
            layers = [use.layer for use in uses if use.editor is self.editors[name]]
            tensors = {tensor for call in int8_calls.get(name, ()) for tensor in call.tensors}
            if layers or tensors:
                # Only `observed` may keep the moments, so that each is freed once its weight is done.
                program = self.methods[name]
                self.observed.update(observe(program, layers, calls, for_feedback, tensors, self._spill))

    def calibrate_for_any_plan(self, divisions: Mapping[str, Division], recipe: Recipe) -> None:
        def for_feedback(layer: Layer) -> bool:
            # Few backends have a convolution in int4.
            is_long = layer.weight.meta["val"].shape[1:].numel() > _LONGEST_FOR_INT8_FEEDBACK
            return recipe.error_feedback and not (layer.is_convolution and is_long)

        fitting = {name: division.fitting for name, division in divisions.items()}
        steering = {name: division.steering for name, division in divisions.items()}
        self.calibrate(fitting, self.weights, self.int8_candidates, for_feedback)
        self.calibrate(steering, [], self.int8_candidates, for_feedback)

    def take_moments(self, uses: Sequence[Use]) -> InputMoments | None:
        """Returns the moments of all the inputs that a weight is applied to, and forgets them."""
        per_use = [self.observed.moments.pop(use.layer.call, None) for use in uses]
        # An embedding's elements are used as they are, so none may make up for the error of another.
        is_embedding = any(use.layer.kind is LayerKind.EMBEDDING for use in uses)
        products = [moments.squares if is_embedding else moments.products for moments in per_use if moments]
        return InputMoments(sum(products[1:], products[0])) if products else None

    def packed_as(self, choices: Sequence[Choice], pack: Callable[..., Rounded | None]) -> Iterator[_Stored]:
        """Yields each weight in its chosen encoding, with the choice's note."""
        # Calibration is over, and the quantized weights can use the room.
        for uses in self.weights:
            forget_rows(uses[0].rows)
        for number, (uses, choice) in enumerate(zip(self.weights, choices, strict=True), start=1):
            announce(f"quantizing weight {number} of {len(self.weights)}")
            yield pack(uses[0].rows, choice, self.take_moments(uses)), choice.note

    def apply(
        self, stored: Iterable[_Stored], int8_calls: Mapping[str, Sequence[Int8Call]]
    ) -> QuantizationResult:
        """Edits the programs, and describes the result. `stored` is as `packed_as` gives it."""
        digest = hashlib.sha256()
        entries = []
        for uses, (rounded, note) in zip(self.weights, stored, strict=True):
            entries.append(_report_entry(uses, rounded, note))
            packed = rounded.packed if rounded else None
            for part in filter(torch.is_tensor, packed.parts if packed else ()):
                digest.update(part.numpy().data)
            replace_weight(uses, packed and self._set_aside(packed))
        for grids in self.finish(int8_calls):
            digest.update(repr(grids).encode())
        for program in self.methods.values():
            entries += _other_constants(program)
        return QuantizationResult(list(dict.fromkeys(entries)), digest.hexdigest(), any(int8_calls.values()))

    def _set_aside(self, packed: Packed) -> Packed:
        if self._spill is None:
            return packed
        # The moments that this weight was rounded by are done with.
        release_spilled_pages()
        return packed.moved(self._spill.moved)

    def finish(self, int8_calls: Mapping[str, Sequence[Int8Call]]) -> list[list[tuple[float, int] | None]]:
        """Rounds the tensors of these calls, and commits all edits. Returns the grids of each method."""
        grids = []
        for name, editor in self.editors.items():
            if int8_calls.get(name):
                grids.append(round_activations(editor, int8_calls[name], self.observed.ranges))
            elif name in int8_calls and self._is_integer_only:
                mark_calibrated(editor.graph)
            editor.commit()
            drop_dead_code(editor.program)
        return grids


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
    parts = chunks(len(use.rows), use.rows[0].numel(), _ELEMENTS_CHECKED_AT_ONCE)
    ends = [float(end) for rows in parts for end in use.rows[rows].aminmax()]
    if not all(map(math.isfinite, ends)):
        kind = "NaN" if any(map(math.isnan, ends)) else "an infinity"
        raise PtekitError(f"cannot quantize the weight {use.name}: it holds {kind}")


def pack_for_a_plan(rows: torch.Tensor, choice: Choice, moments: InputMoments | None) -> Rounded | None:
    if moments and choice.encoding == "int8" and rows[0].numel() > _LONGEST_FOR_INT8_FEEDBACK:
        moments = InputMoments(moments.squares)
    return _pack(rows, choice, moments)


def _pack(rows: torch.Tensor, choice: Choice, moments: InputMoments | None) -> Rounded | None:
    """Returns a weight in its chosen encoding, or None if it stays in float32."""
    bits = BITS[choice.encoding]
    if bits == 32:
        return None
    if bits == 16:
        return round_to_fp16(rows)
    return quantize(rows, bits, choice.group, moments)


def _report_entry(uses: Sequence[Use], rounded: Rounded | None, note: str) -> StoredWeight:
    modules = tuple(dict.fromkeys(module_path(use.layer.call) for use in uses))
    use = uses[0]
    if rounded is None:
        return StoredWeight(use.name, modules, dtype_name(use.rows.dtype), use.rows.nbytes, 0.0, note)
    packed, error = rounded
    return StoredWeight(use.name, modules, packed.encoding, packed.bytes, float(f"{error:.3g}"), note)


def replace_weight(uses: Sequence[Use], packed: Packed | None) -> None:
    if packed:
        for use in uses:
            _replace_use(use, packed)


def _replace_use(use: Use, packed: Packed) -> None:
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
