"""The result of a verification, as data and as text."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.formatting import counted

_WORST_SHOWN = 5
_LONGEST_QUOTE = 70


@dataclass(frozen=True)
class Trial:
    """The comparison of one call with eager."""

    # The dtypes and shapes of the inputs, as text.
    inputs: str
    # The largest difference from eager, relative to eager's largest output. It is None if not measurable.
    error: float | None
    # A description of what is wrong, or None if the call matches.
    mismatch: str | None
    method: str = "forward"
    # The origin of the inputs' values, such as the example.
    values: str = ""
    # The lowest cosine similarity between any output and eager's.
    cosine: float | None = None
    # The largest error that would still have passed.
    allowed: float = 0.0


@dataclass(frozen=True)
class Divergence:
    """The first of the model's operators whose result the program does not reproduce."""

    operator: str
    module: str
    source: str


@dataclass(frozen=True)
class Loss:
    """The accuracy that quantization loses in eager PyTorch. Its figures are defined as in a `Trial`."""

    error: float
    cosine: float | None


@dataclass(frozen=True)
class InputLoss:
    """The loss on one input of the user's data."""

    # It says where the input is, as in "texts.txt:3".
    input: str
    loss: float
    # The input itself, if it is a text.
    text: str | None = None
    # Why the outputs cannot be compared, in which case the loss is infinite.
    fault: str | None = None
    # The model's answer and the file's, if they are classes or transcripts.
    expected: str | None = None
    actual: str | None = None
    # The cosine of a classifier's logits, which ranks inputs whose losses are equal.
    cosine: float | None = None

    def __str__(self) -> str:
        parts = [f"{self.loss:<9.3g} {self.input}"]
        if self.text is not None:
            parts.append(_quoted(self.text))
        if self.cosine is not None:
            parts.append(f"cosine {self.cosine:.6f}")
        if self.fault:
            parts.append(self.fault)
        elif self.loss and self.expected is not None and self.actual is not None:
            parts.append(f"the model says {_quoted(self.expected)}, and the file {_quoted(self.actual)}")
        return "  ".join(parts)


@dataclass(frozen=True)
class Accuracy:
    """How close the file is to the model's own library, on the user's data."""

    # The name of the measure, and its figure over all the inputs.
    measure: str
    value: float
    # This is the figure itself, or 1 minus it for an agreement or a cosine.
    loss: float
    max_loss: float | None
    inputs: list[InputLoss]

    @property
    def worst(self) -> list[InputLoss]:
        return sorted(self.inputs, key=lambda each: (-each.loss, each.cosine or 0))[:_WORST_SHOWN]

    @property
    def failure(self) -> str | None:
        """Why the file does not pass, if it does not. An input with a fault fails it under any limit."""
        if faulty := [each for each in self.inputs if each.fault]:
            share = f"{len(faulty)} of {counted(len(self.inputs), 'input')}"
            return f"{share} cannot be scored. On {faulty[0].input}, {faulty[0].fault}"
        limit = math.inf if self.max_loss is None else self.max_loss
        # One wrong class in ten is within a limit of 0.1, however the mean was rounded.
        if self.loss > limit and not math.isclose(self.loss, limit):
            return f"the loss is {self.loss:.3g}, above the limit of {limit:g}"
        return None

    def as_dict(self) -> dict[str, Any]:
        return {**asdict(self), "worst": list(map(asdict, self.worst))}

    def lines(self) -> list[str]:
        figure = f"{self.value:.6f}" if math.isfinite(self.value) else "undefined"
        limit = "with no limit given"
        if self.max_loss is not None:
            limit = f"{'ABOVE' if self.failure else 'within'} the limit of {self.max_loss:g}"
        lines = [
            f"{self.measure:<15} {figure}, on {counted(len(self.inputs), 'input')}",
            f"loss            {self.loss:.3g}, {limit}",
        ]
        shown = [each for each in self.worst if each.loss or each.cosine is not None]
        return lines + [f"{'' if rank else 'worst':<16}{each}" for rank, each in enumerate(shown)]


@dataclass
class Verification:
    """The result of `ptekit.verify`."""

    # A description of what ran the file.
    runner: str
    rtol: float
    atol: float
    # The reason for the tolerance, such as "for float16". It is empty if `max_loss` took its place.
    basis: str
    trials: list[Trial] = field(default_factory=list)
    # A description of how the runtime failed or crashed, if it did.
    failure: str | None = None
    divergence: Divergence | None = None
    notes: list[str] = field(default_factory=list)
    # Whatever was not checked, so that a pass says nothing of it.
    unchecked: list[str] = field(default_factory=list)
    # If this is set, the trials compare the file with the quantized model, and not with the float one.
    quantization: Loss | None = None
    # The calls that a task makes for natural inputs. They are checked in the same way as `trials`.
    natural_trials: list[Trial] = field(default_factory=list)
    # This is set if the user gave data.
    accuracy: Accuracy | None = None

    @property
    def passed(self) -> bool:
        return self.error is None

    @property
    def error(self) -> PtekitError | None:
        """The first failure or mismatch, as an exception to raise. It is None if the file passed."""
        if self.failure:
            return PtekitError(self.failure)
        if self.accuracy and self.accuracy.failure:
            return PtekitError(self.accuracy.failure)
        for trials, where in ((self.trials, ""), (self.natural_trials, " on natural inputs")):
            for trial in trials:
                if trial.mismatch:
                    return PtekitError(f"the program differs from eager{where}: {trial.mismatch}")
        return None

    def as_dict(self) -> dict[str, Any]:
        accuracy = self.accuracy.as_dict() if self.accuracy else None
        return {"passed": self.passed, **asdict(self), "accuracy": accuracy}

    def __str__(self) -> str:
        absolute = f", plus {self.atol:g}" if self.atol else ""
        tolerance = f"{self.rtol:g} of the largest output{absolute} ({self.basis})"
        if self.quantization:
            tolerance += ", against the same quantized weights in eager"
        lines = [f"ran on          {self.runner}"]
        if self.basis:
            lines.append(f"tolerance       {tolerance}")
        has_several_methods = len({trial.method for trial in self.trials}) > 1
        for (method, inputs), trials in _by_method_and_inputs(self.trials).items():
            lines.append(_summary_line(f"{method}: {inputs}" if has_several_methods else inputs, trials))
        for method in dict.fromkeys(trial.method for trial in self.natural_trials):
            trials = [trial for trial in self.natural_trials if trial.method == method]
            title = trials[0].values
            lines.append(_summary_line(f"{method}: {title}" if has_several_methods else title, trials))
        if loss := self.quantization:
            cosine = "" if loss.cosine is None else f", cosine {loss.cosine:.6f}"
            lines.append(f"quantization    those against the float model: error {loss.error:.1e}{cosine}")
        if divergence := self.divergence:
            module = f" in {divergence.module}" if divergence.module else ""
            lines.append(f"first diverges  {divergence.operator}{module}")
            if divergence.source:
                lines.append(f"      at {divergence.source}")
        if self.accuracy:
            lines += self.accuracy.lines()
        lines += [f"not checked     {text}" for text in self.unchecked]
        lines += [f"note            {note}" for note in self.notes]
        return "\n".join(lines)


def _quoted(text: str) -> str:
    return f'"{text[:_LONGEST_QUOTE]}{"…" if text[_LONGEST_QUOTE:] else ""}"'


def _by_method_and_inputs(trials: list[Trial]) -> dict[tuple[str, str], list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.method, trial.inputs].append(trial)
    return groups


def _summary_line(title: str, trials: list[Trial]) -> str:
    """Returns one line for the calls on inputs of one shape, with the worst of their figures."""
    parts = [title]
    if errors := [trial.error for trial in trials if trial.error is not None]:
        parts.append(f"error {max(errors):.1e}")
    if cosines := [trial.cosine for trial in trials if trial.cosine is not None]:
        parts.append(f"cosine {min(cosines):.6f}")
    calls = counted(len(trials), "call")
    wrong = sum(1 for trial in trials if trial.mismatch)
    parts.append(f"in {wrong} of {calls}" if wrong else f"in {calls}")
    verdict = "MISMATCH" if wrong else "matches"
    return f"{verdict:<16}{', '.join(parts)}"
