"""Quantizes each weight in every encoding that it could have, and lists what each loses."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.encodings.int8_costs import Int8Call, Int8Costs, element_count
from ptekit.exir_ext.encodings.packed import BITS, Packed
from ptekit.exir_ext.encodings.precisions import Precisions
from ptekit.exir_ext.partition.plan import ConfiguredBackend
from ptekit.exir_ext.quantization.choice import Choice, Use, choose, may_run_in_int8
from ptekit.exir_ext.quantization.compress import Quantizer, pack_for_a_plan
from ptekit.exir_ext.quantization.recipe import Recipe
from ptekit.exir_ext.quantization.rounding import Rounded
from ptekit.frontend.export.auto.sensitivity import Sensitivities

_FLOAT32 = Choice("float32", None)
_INT8 = Choice("int8", None)
# What a call on the CPU is taken to cost for each element, in bytes moved.
_FALLBACK_BYTES = 100


@dataclass(frozen=True, eq=False)
class WeightOption:
    """One way to store a weight."""

    choice: Choice
    # It is None for a weight that stays as it is.
    rounded: Rounded | None
    cost: int
    loss: float

    @property
    def packed(self) -> Packed | None:
        return self.rounded.packed if self.rounded else None

    def value(self, price: float) -> float:
        """Returns the cost, with the loss at a price in bytes."""
        return self.cost + price * self.loss


class Menu:
    """Everything that the search may choose, apart from fp16 activations.

    Attributes:
        on_floats: for each of the quantizer's weights, its options on float activations.
        on_int8: by its number, the option of each weight whose layers may run on int8 activations.
        int8_savings: the calls that may run on int8 activations, with what each saves against float32.
        rounding_losses: the loss of rounding each tensor of those calls.
    """

    def __init__(
        self,
        quantizer: Quantizer,
        recipe: Recipe,
        stage: ConfiguredBackend,
        sensitivities: Sensitivities,
        measured: Container[Node],
    ) -> None:
        """Takes a calibrated quantizer. `measured` are the calls that the samples reach."""
        backend = stage.backend
        precisions = backend.precisions(stage.options)
        self.int8_costs = precisions.int8_costs or backend.int8_costs
        self.int8_savings: dict[Int8Call, int] = {}
        # The default costs are those of a backend that has no int8 kernels of its own.
        if recipe.activations != "float32" and self.int8_costs != Int8Costs():
            self._find_int8_calls(quantizer, replace(recipe, scheme="int8"), stage, sensitivities.rounded)
        tensors = (tensor for call in self.int8_savings for tensor in call.tensors)
        self.rounding_losses = {tensor: sensitivities.of_activation(tensor) for tensor in tensors}

        self.on_floats: list[list[WeightOption]] = []
        self.on_int8: dict[int, WeightOption] = {}
        int8_layers = {call.node for call in self.int8_savings}
        for number, choices in enumerate(_choices(quantizer, recipe, stage)):
            announce(f"quantizing weight {number + 1} of {len(quantizer.weights)}")
            uses = quantizer.weights[number]
            calls = [use.layer.call for use in uses]
            if not any(call in measured or recipe.listed_for(call) for call in calls):
                choices = [_FLOAT32]
            may_be_in_int8 = not int8_layers.isdisjoint(calls)
            moments = quantizer.take_moments(uses)
            options = {}
            for choice in dict.fromkeys([*choices, _INT8] if may_be_in_int8 else choices):
                stored = pack_for_a_plan(uses[0].rows, choice, moments)
                packed = stored.packed if stored else None
                loss = sensitivities.of_weight(number, packed) if packed else 0.0
                size = packed.bytes if packed else uses[0].rows.nbytes
                options[choice] = WeightOption(choice, stored, size, loss)
            self.on_floats.append(
                [_with_input_losses(options[choice], uses, precisions, sensitivities) for choice in choices]
            )
            if may_be_in_int8:
                self.on_int8[number] = options[_INT8]

    def _find_int8_calls(
        self, quantizer: Quantizer, recipe: Recipe, stage: ConfiguredBackend, rounded: Container[Node]
    ) -> None:
        barred = {
            use.layer.call
            for uses in quantizer.weights
            if not may_run_in_int8(uses, recipe, stage.backend.encodings)
            for use in uses
        }
        for calls in quantizer.int8_candidates.values():
            for call in calls:
                is_allowed = call.node not in barred and all(tensor in rounded for tensor in call.tensors)
                if is_allowed and (saving := self.int8_costs.saving(call)) is not None:
                    self.int8_savings[call] = saving
        if self.int8_costs.is_integer_only:
            # Such a backend's savings only rank the calls. One in floats would fall back to the CPU.
            for call in self.int8_savings:
                self.int8_savings[call] *= _FALLBACK_BYTES * sum(map(element_count, call.tensors))


def _with_input_losses(
    option: WeightOption, uses: Sequence[Use], precisions: Precisions, sensitivities: Sensitivities
) -> WeightOption:
    """Adds what the weight's layers lose if the backend rounds their float inputs for this encoding."""
    if not (option.packed and precisions.rounds_input):
        return option
    layers = [use.layer for use in uses if precisions.rounds_input(use.layer, option.packed)]
    return replace(option, loss=option.loss + sum(map(sensitivities.of_input, layers)))


def _choices(quantizer: Quantizer, recipe: Recipe, stage: ConfiguredBackend) -> list[Sequence[Choice]]:
    """Returns what each scheme would choose for each weight, from the widest to the narrowest."""
    by_scheme = [
        choose(quantizer.weights, replace(recipe, scheme=scheme), stage.backend.encodings)
        for scheme in reversed(BITS)
    ]
    return [
        list(dict.fromkeys(replace(choice, note="") for choice in choices))
        for choices in zip(*by_scheme, strict=True)
    ]
