"""The loss that the search keeps within `max_loss`, for a task and for a model with none."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.quantization.matching import Sample
from ptekit.frontend.execution.comparison import is_ordinary
from ptekit.frontend.execution.measures import (
    COSINE,
    EXACT_MATCH,
    MEAN_SQUARED_ERROR,
    TOP_1_AGREEMENT,
    Measure,
)
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.models.conventions import are_logits, conventions_of
from ptekit.frontend.sources.models.hub_cards import Card
from ptekit.frontend.tasks import load_task
from ptekit.frontend.tasks.base.task import MethodCall
from ptekit.frontend.tasks.decoders.kl_divergence import KL_DIVERGENCE, MOST_POSITIONS

# Takes a way to call methods, a method with one of its samples, and the float model's outputs if they are
# known. Returns the outputs that the measure compares.
Script = Callable[[MethodCall, str, Sample, Any], Any]


def _call_once(call: MethodCall, method: str, sample: Sample, _expected: Any) -> Any:
    outputs = call(method, sample)
    return outputs[0] if len(outputs) == 1 else outputs


def _cosine_probe(output: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    counted = is_ordinary(output)
    return noise * counted / (float(output[counted].norm()) or 1)


def _kl_probe(logits: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    probabilities = logits.softmax(-1)
    scaled = probabilities.sqrt() * noise
    return (scaled - probabilities * scaled.sum(-1, keepdim=True)) / math.sqrt(logits[..., 0].numel())


def _squared_error_probe(output: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    return noise * math.sqrt(2 / output.numel())


# The measures that are smooth enough to steer by. See `Objective.probe`.
_PROBES = {COSINE: _cosine_probe, KL_DIVERGENCE: _kl_probe, MEAN_SQUARED_ERROR: _squared_error_probe}


@dataclass(frozen=True)
class Objective:
    """The loss of one sample, as `verify --on` defines it.

    Attributes:
        measure: the smooth loss that steers the search, and that is held with a margin.
        script: runs one sample.
        positions: for a decoder that gives only its last position's logits, at how many to measure.
        is_classifier: says whether outputs are a classifier's, whose top-1 agreement is held too.
        keeps_state: whether each sample finds the state that the one before has left.
    """

    measure: Measure = COSINE
    script: Script = _call_once
    positions: int = 1
    is_classifier: Callable[[Any], bool] = lambda _: False
    keeps_state: bool = False

    def probe(self, output: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """Returns a random direction whose covariance is the Hessian of the loss at this output."""
        noise = torch.randn(output.shape, generator=generator)
        return _PROBES[self.measure](output.detach().float(), noise).to(output.dtype)


def model_objective(model: Any, labels: Sequence[str] | None) -> Objective:
    conventions = conventions_of(model, Card())
    return Objective(
        is_classifier=lambda outputs: are_logits([outputs], conventions, labels or ()), keeps_state=True
    )


def task_objective(record: TaskRecord) -> Objective:
    task = load_task(record.task)
    measure = task.measure_for(record)
    script = _reply_script(partial(task.reply_logits, record)) if task.reply_logits else _call_once
    if measure in (TOP_1_AGREEMENT, EXACT_MATCH):
        return Objective(script=script, is_classifier=torch.is_tensor)
    if measure not in _PROBES:
        raise UsageError(
            f"quantize=auto cannot steer by the {measure.name}, which is the loss of {record.task}: "
            "choose int8, int4 or fp16, and measure the file with `ptekit verify --on`"
        )
    is_decoder = measure is KL_DIVERGENCE and not task.reply_logits
    return Objective(measure, script, positions=MOST_POSITIONS if is_decoder else 1)


def _reply_script(reply_logits: Callable[[MethodCall, Sample, Any], torch.Tensor]) -> Script:
    return lambda call, _method, sample, expected: reply_logits(call, sample, expected)
