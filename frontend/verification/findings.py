"""What a verification finds."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ptekit.exir_ext.errors import PtekitError


@dataclass(frozen=True)
class Trial:
    inputs: str
    # The largest difference from eager, over eager's largest output. None where there is no such number.
    error: float | None
    # What is wrong, if anything.
    mismatch: str | None


@dataclass(frozen=True)
class Divergence:
    """The first of the model's operators whose result the program does not reproduce."""

    operator: str
    module: str
    source: str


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
        for trial in self.trials:
            error = "" if trial.error is None else f", error {trial.error:.1e}"
            lines.append(f"{'MISMATCH' if trial.mismatch else 'matches':<16}{trial.inputs}{error}")
        if found := self.divergence:
            lines.append(f"first diverges  {found.operator}{found.module and f' in {found.module}'}")
            lines += [f"      at {found.source}"] if found.source else []
        return "\n".join([*lines, *(f"note            {note}" for note in self.notes)])
