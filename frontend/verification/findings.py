"""The result of a verification, as data and as text."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.formatting import counted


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


@dataclass
class Verification:
    """The result of `ptekit.verify`."""

    # A description of what ran the file.
    runner: str
    rtol: float
    atol: float
    # The reason for the tolerance, such as "for float16".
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

    @property
    def passed(self) -> bool:
        return self.error is None

    @property
    def error(self) -> PtekitError | None:
        """The first failure or mismatch, as an exception to raise. It is None if the file passed."""
        if self.failure:
            return PtekitError(self.failure)
        for trial in self.trials:
            if trial.mismatch:
                return PtekitError(f"the program differs from eager: {trial.mismatch}")
        return None

    def as_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, **asdict(self)}

    def __str__(self) -> str:
        absolute = f", plus {self.atol:g}" if self.atol else ""
        tolerance = f"{self.rtol:g} of the largest output{absolute} ({self.basis})"
        if self.quantization:
            tolerance += ", against the same quantized weights in eager"
        lines = [f"ran on          {self.runner}", f"tolerance       {tolerance}"]
        has_several_methods = len({trial.method for trial in self.trials}) > 1
        for (method, inputs), trials in _by_method_and_inputs(self.trials).items():
            lines.append(_summary_line(f"{method}: {inputs}" if has_several_methods else inputs, trials))
        if loss := self.quantization:
            cosine = "" if loss.cosine is None else f", cosine {loss.cosine:.6f}"
            lines.append(f"quantization    those against the float model: error {loss.error:.1e}{cosine}")
        if divergence := self.divergence:
            module = f" in {divergence.module}" if divergence.module else ""
            lines.append(f"first diverges  {divergence.operator}{module}")
            if divergence.source:
                lines.append(f"      at {divergence.source}")
        lines += [f"not checked     {text}" for text in self.unchecked]
        lines += [f"note            {note}" for note in self.notes]
        return "\n".join(lines)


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
