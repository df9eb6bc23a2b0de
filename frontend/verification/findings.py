"""What a verification finds."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.wording import counted


@dataclass(frozen=True)
class Trial:
    inputs: str
    # The largest difference from eager, over eager's largest output. None where there is no such number.
    error: float | None
    # What is wrong, if anything.
    mismatch: str | None
    method: str = "forward"
    # Where the inputs come from.
    values: str = ""
    # Of the angle between an output and eager's, for the output where it is least.
    cosine: float | None = None
    # The error that would still have passed.
    allowed: float = 0.0


@dataclass(frozen=True)
class Divergence:
    """The first of the model's operators whose result the program does not reproduce."""

    operator: str
    module: str
    source: str


@dataclass(frozen=True)
class Loss:
    """Of the quantized weights against the model's own, both in PyTorch. As in a `Trial`."""

    error: float
    cosine: float | None


@dataclass
class Verification:
    runner: str
    rtol: float
    atol: float
    # What the tolerance follows from.
    basis: str
    trials: list[Trial] = field(default_factory=list)
    # How the runtime failed or crashed, if it did.
    failure: str | None = None
    divergence: Divergence | None = None
    notes: list[str] = field(default_factory=list)
    # What a pass does not vouch for.
    unchecked: list[str] = field(default_factory=list)
    # If set, the trials compare the file with the quantized weights.
    quantization: Loss | None = None

    @property
    def passed(self) -> bool:
        return self.error is None

    @property
    def error(self) -> PtekitError | None:
        mismatch = next((trial.mismatch for trial in self.trials if trial.mismatch), None)
        message = self.failure or (mismatch and f"the program differs from eager: {mismatch}")
        return PtekitError(message) if message else None

    def as_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, **asdict(self)}

    def __str__(self) -> str:
        extra = f", plus {self.atol:g}" if self.atol else ""
        lines = [
            f"ran on          {self.runner}",
            f"tolerance       {self.rtol:g} of the largest output{extra} ({self.basis})",
        ]
        has_several = len({trial.method for trial in self.trials}) > 1
        for (method, inputs), trials in _grouped(self.trials).items():
            lines.append(_line(f"{method}: {inputs}" if has_several else inputs, trials))
        if loss := self.quantization:
            cosine = "" if loss.cosine is None else f", cosine {loss.cosine:.6f}"
            lines[1] += ", against the same quantized weights in eager"
            lines.append(f"quantization    those against the float model: error {loss.error:.1e}{cosine}")
        if found := self.divergence:
            lines.append(f"first diverges  {found.operator}{found.module and f' in {found.module}'}")
            lines += [f"      at {found.source}"] if found.source else []
        lines += [f"not checked     {each}" for each in self.unchecked]
        return "\n".join([*lines, *(f"note            {note}" for note in self.notes)])


def _grouped(trials: list[Trial]) -> dict[tuple[str, str], list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.method, trial.inputs].append(trial)
    return groups


def _line(inputs: str, trials: list[Trial]) -> str:
    """For the calls on inputs of one shape, with the worst of their figures."""
    errors = [trial.error for trial in trials if trial.error is not None]
    cosines = [trial.cosine for trial in trials if trial.cosine is not None]
    wrong = sum(bool(trial.mismatch) for trial in trials)
    parts = [
        inputs,
        *([f"error {max(errors):.1e}"] if errors else []),
        *([f"cosine {min(cosines):.6f}"] if cosines else []),
        f"in {f'{wrong} of ' * bool(wrong)}{counted(len(trials), 'call')}",
    ]
    return f"{'MISMATCH' if wrong else 'matches':<16}{', '.join(parts)}"
