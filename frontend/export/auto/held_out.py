"""Measures the loss of a simulated program on samples, and bounds its loss on further ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import PtekitError, UsageError, first_line
from ptekit.exir_ext.quantization.matching import Sample
from ptekit.frontend.execution.measures import TOP_1_AGREEMENT, Score, mean_loss
from ptekit.frontend.export.auto.objective import Objective
from ptekit.frontend.export.auto.simulation import Simulation

# A method, and the inputs of a call.
Case = tuple[str, Sample]
# Further data is never quite like the samples, however many those are.
LEAST_MARGIN = 1.25
# Two classes are tied if neither is twice as likely as the other. Any rounding may swap those, even fp16's.
_TIED_LOGITS = math.log(2)


@dataclass(frozen=True)
class Measurement:
    """The losses of the method that loses most."""

    loss: float
    # What the mean loss on further data of this kind is unlikely to exceed.
    bound: float
    # For a classifier, the share of the samples whose class changes.
    disagreement: float | None
    # The share whose class changes to one that was not tied with it.
    clear_disagreement: float

    def is_within(self, limit: float) -> bool:
        return self.bound <= limit and self.clear_disagreement <= limit


class Yardstick:
    """Some samples, with the float model's outputs for them."""

    def __init__(self, exact: Simulation, objective: Objective, cases: Sequence[Case]) -> None:
        self.cases = cases
        self._objective = objective
        self._expected = self._outputs(exact, [None] * len(cases), "running the float model")
        for expected in self._expected:
            if fault := objective.measure.score(expected, expected).fault:
                raise UsageError(f"the loss cannot be measured on the calibration data: {fault}")

    @property
    def has_classes(self) -> bool:
        return any(map(self._objective.is_classifier, self._expected))

    def measure(self, simulation: Simulation, purpose: str) -> Measurement:
        actual = self._outputs(simulation, self._expected, purpose)
        scores: dict[str, list[Score]] = {method: [] for method, _ in self.cases}
        top_1_scores = []
        clear_scores = []
        for (method, _), expected, outputs in zip(self.cases, self._expected, actual, strict=True):
            scores[method].append(self._objective.measure.score(expected, outputs))
            if self._objective.is_classifier(expected):
                top_1_scores.append(TOP_1_AGREEMENT.score(expected, outputs))
                clear_scores.append(TOP_1_AGREEMENT.score(_with_ties(expected), outputs))
        return Measurement(
            loss=max(map(mean_loss, scores.values())),
            bound=max(map(upper_bound, scores.values())),
            disagreement=mean_loss(top_1_scores) if top_1_scores else None,
            clear_disagreement=mean_loss(clear_scores) if clear_scores else 0.0,
        )

    def _outputs(self, simulation: Simulation, expected: Sequence[Any], purpose: str) -> list[Any]:
        outputs = []
        sessions = simulation.sessions(self._objective.keeps_state)
        for number, (method, sample) in enumerate(self.cases):
            announce(f"{purpose}, on call {number + 1} of {len(self.cases)}")
            try:
                outputs.append(self._objective.script(next(sessions), method, sample, expected[number]))
            except PtekitError:
                raise
            except Exception as error:
                raise UsageError(
                    f"{method} does not run on a calibration call: {first_line(error)}"
                ) from error
        return outputs


def _with_ties(logits: torch.Tensor) -> torch.Tensor:
    """Gives all the classes that are tied with the likeliest the same logit."""
    return logits.minimum(logits.amax(-1, keepdim=True) - _TIED_LOGITS)


def upper_bound(scores: Sequence[Score]) -> float:
    """Returns the mean loss with a margin of two standard errors, or of more if there are few scores."""
    mean = mean_loss(scores)
    if len(scores) < 2 or not math.isfinite(mean):
        return LEAST_MARGIN * mean
    freedom = len(scores) - 1
    squares = math.fsum((score.weight * (score.loss - mean)) ** 2 for score in scores)
    standard_error = math.sqrt(squares * len(scores) / freedom) / sum(score.weight for score in scores)
    return max(LEAST_MARGIN * mean, mean + (2 + 2 / freedom) * standard_error)
