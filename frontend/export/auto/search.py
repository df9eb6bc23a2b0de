"""Chooses precisions by their estimated losses, and backs off until held-out data agrees."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.channels import advance
from ptekit.exir_ext.encodings.grid import Grid
from ptekit.exir_ext.encodings.precisions import Precisions
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph.programs import copy_program
from ptekit.exir_ext.partition.findings import ChosenPrecisions
from ptekit.exir_ext.partition.plan import ConfiguredBackend
from ptekit.exir_ext.quantization.calibration import require_variety
from ptekit.exir_ext.quantization.compress import (
    QuantizationResult,
    Quantizer,
    check_quantizable,
    replace_weight,
)
from ptekit.exir_ext.quantization.matching import Sample
from ptekit.exir_ext.quantization.plan import LEAST_CALLS, Division, PrecisionPlan, divide
from ptekit.exir_ext.quantization.recipe import Recipe
from ptekit.exir_ext.threads import single_threaded_operators
from ptekit.frontend.export.auto.explanation import layer_precisions
from ptekit.frontend.export.auto.held_out import LEAST_MARGIN, Measurement, Yardstick
from ptekit.frontend.export.auto.menu import Menu
from ptekit.frontend.export.auto.objective import Objective
from ptekit.frontend.export.auto.sensitivity import Sensitivities
from ptekit.frontend.export.auto.simulation import Simulation
from ptekit.frontend.export.auto.tradeoffs import Candidate, Tradeoffs

Methods = Mapping[str, ExportedProgram]
Samples = Mapping[str, Sequence[Sample]]

_MOST_ATTEMPTS = 8
# A choice that would use up all of `max_loss` must save at least this share of the cheapest plan's cost.
_LEAST_SAVING = 0.1
# A classifier asks for more, since any loss changes some classes.
_LEAST_SAVING_FOR_CLASSES = 0.4
# More careful options for fp16 are tried for as long as it loses more than this share of `max_loss`.
_MOST_FOR_FP16 = 0.5
# A smaller `max_loss` asks for exact results all the same, and its price in bytes could overflow.
_LEAST_PRICED_LOSS = 1e-20


@dataclass(frozen=True)
class Outcome:
    # The backend, with the options that the chosen precisions need.
    stage: ConfiguredBackend
    # The recipe, with the plan that was chosen.
    recipe: Recipe
    result: QuantizationResult
    findings: ChosenPrecisions
    # The samples on which the backend is to calibrate the quantized methods.
    samples: Samples


@dataclass(frozen=True)
class _Variant:
    """The float program with one precision of activations, and the plans that build on it."""

    stage: ConfiguredBackend
    # Copies of the methods, in which the backend has marked the calls that stay in float32.
    methods: Methods
    in_fp16: set[Node]
    base_loss: float
    tradeoffs: Tradeoffs


def quantize_within_loss(
    methods: Methods, stage: ConfiguredBackend, recipe: Recipe, samples: Samples, objective: Objective
) -> Outcome:
    """Quantizes transformed programs in place."""
    # The last digit of a sum depends on the number of threads, and may tip a choice.
    with single_threaded_operators(), torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        try:
            return _Search(methods, stage, recipe, samples, objective).run()
        finally:
            advance(None)


class _Search:
    def __init__(
        self,
        methods: Methods,
        stage: ConfiguredBackend,
        recipe: Recipe,
        samples: Samples,
        objective: Objective,
    ) -> None:
        self._recipe = recipe
        self._objective = objective
        divisions = _divided(samples)
        self._seen = {method: division.seen for method, division in divisions.items()}
        steering = [(method, sample) for method, each in divisions.items() for sample in each.steering]
        held_out = [(method, sample) for method, each in divisions.items() for sample in each.held_out]

        advance(0.0)
        check_quantizable(methods, recipe)
        self._quantizer = Quantizer(methods, stage.backend.int8_costs)
        self._quantizer.calibrate_for_any_plan(divisions, recipe)
        advance(0.15)
        exact = Simulation(methods, Precisions(), objective.positions)
        self._steering = Yardstick(exact, objective, steering)
        self._held_out = Yardstick(exact, objective, held_out)
        advance(0.2)
        ranges = self._quantizer.observed.ranges.items()
        grids = {tensor: grid for tensor, ends in ranges if (grid := Grid.covering(*ends))}
        may_round_inputs = bool(stage.backend.precisions(stage.options).rounds_input)
        sensitivities = Sensitivities(self._quantizer, grids, objective, steering, may_round_inputs)
        advance(0.35)
        measured = {node for name in exact.called for node in methods[name].graph.nodes}
        self._menu = Menu(self._quantizer, recipe, stage, sensitivities, measured)
        advance(0.65)
        self._variants = [self._variant(stage, stage)]
        # One option applies to all the methods, so the loss of each must be known.
        if recipe.activations == "auto" and exact.called == set(methods):
            self._variants += self._variants_in_fp16(stage)

    def run(self) -> Outcome:
        limit = self._recipe.max_loss
        advance(0.75)
        budget = limit / LEAST_MARGIN
        variant, candidate = self._cheapest_within(budget)
        if candidate.loss:
            measured = self._steering.measure(self._simulated(variant, candidate), "checking the estimates")
            budget *= min(max(candidate.loss / (measured.loss or candidate.loss), 0.01), 2)

        for attempt in range(1, _MOST_ATTEMPTS + 1):
            advance(1 - 0.15 / attempt)
            variant, candidate = self._cheapest_within(budget if attempt < _MOST_ATTEMPTS else 0)
            measured = self._held_out.measure(
                self._simulated(variant, candidate), f"judging choice {attempt}"
            )
            if measured.is_within(limit):
                return self._outcome(variant, candidate, measured)
            budget = candidate.loss * _cut_for(measured, limit, attempt)
        raise UsageError(
            f"max_loss={limit:g} cannot be met: with the precisions that your options fix, the loss is "
            f"{max(measured.bound, measured.clear_disagreement):.2g} with its margin"
        )

    def _variant(self, stage: ConfiguredBackend, final: ConfiguredBackend) -> _Variant:
        """Marks the program by one stage's options, to be compiled with those of `final`."""
        originals = self._quantizer.methods
        methods = {name: copy_program(program) for name, program in originals.items()}
        precisions = stage.backend.precisions(stage.options)
        base_loss = 0.0
        if stage.options.needs_calibration:
            for name, program in methods.items():
                stage.backend.calibrate(program, stage.options, self._seen.get(name, []))
            simulation = Simulation(methods, precisions, self._objective.positions)
            base_loss = self._steering.measure(simulation, "trying fp16").loss
        in_fp16 = {node for node, marked in _pairs(originals, methods) if precisions.is_in_fp16(marked)}
        tradeoffs = Tradeoffs(self._quantizer, self._menu, precisions, in_fp16, base_loss)
        return _Variant(final, methods, in_fp16, base_loss, tradeoffs)

    def _variants_in_fp16(self, stage: ConfiguredBackend) -> Iterator[_Variant]:
        """Yields the backend's variants in fp16, up to the first that loses little."""
        offered = stage.backend.precisions(stage.options).fp16_options
        for options in offered:
            # The marks are kept, so the boldest options need add none.
            variant = self._variant(replace(stage, options=options), final=replace(stage, options=offered[0]))
            yield variant
            if variant.base_loss <= _MOST_FOR_FP16 * self._recipe.max_loss:
                return

    def _cheapest_within(self, budget: float) -> tuple[_Variant, Candidate]:
        boldest = self._variants[0].tradeoffs.at_price(0)
        least_cost = max(boldest.cost, sum(option.cost for option in boldest.weights), 1)
        least_saving = _LEAST_SAVING_FOR_CLASSES if self._held_out.has_classes else _LEAST_SAVING
        price = least_saving * least_cost / max(self._recipe.max_loss, _LEAST_PRICED_LOSS)
        found = [(variant, variant.tradeoffs.within(budget, price)) for variant in self._variants]
        fitting = [(variant, candidate) for variant, candidate in found if candidate.loss <= budget]
        return min(fitting or found[:1], key=lambda pair: pair[1].cost + price * pair[1].loss)

    def _plan(self, candidate: Candidate) -> PrecisionPlan:
        chosen = set(candidate.int8_calls)
        return PrecisionPlan(
            encodings=tuple((option.choice.encoding, option.choice.group) for option in candidate.weights),
            int8_calls=tuple(
                (method, position)
                for method, calls in self._quantizer.int8_candidates.items()
                for position, call in enumerate(calls)
                if call in chosen
            ),
        )

    def _simulated(self, variant: _Variant, candidate: Candidate) -> Simulation:
        """Quantizes copies of the methods by the very steps that the chosen plan will take."""
        copies = {name: copy_program(program) for name, program in variant.methods.items()}
        trial = Quantizer(copies, variant.stage.backend.int8_costs)
        ranges = self._quantizer.observed.ranges
        pairs = _pairs(self._quantizer.methods, trial.methods)
        trial.observed.ranges = {copied: ranges[node] for node, copied in pairs if node in ranges}
        for uses, option in zip(trial.weights, candidate.weights, strict=True):
            replace_weight(uses, option.packed)
        trial.finish(trial.int8_calls_in(self._plan(candidate)))
        precisions = variant.stage.backend.precisions(variant.stage.options)
        return Simulation(trial.methods, precisions, self._objective.positions)

    def _outcome(self, variant: _Variant, candidate: Candidate, measured: Measurement) -> Outcome:
        quantizer = self._quantizer
        findings = ChosenPrecisions(
            measure=self._objective.measure.loss_name,
            max_loss=self._recipe.max_loss,
            held_out_loss=measured.loss,
            loss_bound=measured.bound,
            top_1_disagreement=measured.disagreement,
            calibration_calls=sum(map(len, self._seen.values())),
            held_out_calls=len(self._held_out.cases),
            layers=layer_precisions(
                quantizer, self._menu, candidate, variant.in_fp16, variant.base_loss, measured.loss
            ),
        )
        for node, marked in _pairs(quantizer.methods, variant.methods):
            if "custom" in marked.meta:
                node.meta["custom"] = marked.meta["custom"]
        plan = self._plan(candidate)
        stored = ((option.rounded, "") for option in candidate.weights)
        result = quantizer.apply(stored, quantizer.int8_calls_in(plan))
        recipe = replace(self._recipe, plan=plan, activations="int8" if plan.int8_calls else "float32")
        samples = self._seen
        if variant is not self._variants[0]:
            # It has marked the float methods on all of them already.
            samples = {method: calls[:1] for method, calls in samples.items()}
        return Outcome(variant.stage, recipe, result, findings, samples)


def _divided(samples: Samples) -> dict[str, Division]:
    if not samples:
        raise UsageError("quantize=auto measures the loss on typical inputs: give calibration too")
    divisions = {method: divide(calls) for method, calls in samples.items() if calls}
    for method, division in divisions.items():
        require_variety(method, samples[method])
        if not division.held_out:
            raise UsageError(
                f"quantize=auto holds out some of the calibration, so it needs at least {LEAST_CALLS} "
                f"different calls or lines of text, and {method} has {len(division.seen)}: give a few dozen"
            )
    return divisions


def _pairs(originals: Methods, copies: Methods) -> Iterator[tuple[Node, Node]]:
    return chain.from_iterable(
        zip(program.graph.nodes, copies[name].graph.nodes, strict=True) for name, program in originals.items()
    )


def _cut_for(measured: Measurement, limit: float, attempt: int) -> float:
    """Returns the share of a failed plan's estimated loss that the next may have."""
    if measured.bound <= limit:
        # Only a class has changed, which says nothing of how much less would do.
        return 0.5**attempt
    # If cuts in proportion keep failing, some of the loss is not in the estimates.
    return max(limit / measured.bound, 0.05) * 0.95 ** (attempt**2)
