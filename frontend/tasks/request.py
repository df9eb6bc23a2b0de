"""What is asked of a task."""

from dataclasses import dataclass
from typing import Any

from ptekit.frontend.tasks.source import Source


@dataclass(frozen=True)
class TaskRequest:
    task: str
    source: Source
    context: int | None = None
    quantize: str | None = None
    # Text, several texts, or the inputs of each call.
    calibration: Any = None
    # For a file that is only being checked: what its model wrote to calibrate on, if anything.
    own_text: list[list[int]] | None = None

    @property
    def wants_tokenizer(self) -> bool:
        return self.own_text is None

    @property
    def texts(self) -> list[str] | None:
        given = [self.calibration] if isinstance(self.calibration, str) else self.calibration
        is_text = isinstance(given, list | tuple) and given and all(isinstance(each, str) for each in given)
        return list(given) if is_text else None
