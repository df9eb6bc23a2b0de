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
    # Checking a file takes none.
    wants_tokenizer: bool = True

    @property
    def texts(self) -> list[str] | None:
        given = [self.calibration] if isinstance(self.calibration, str) else self.calibration
        is_text = isinstance(given, list | tuple) and given and all(isinstance(each, str) for each in given)
        return list(given) if is_text else None
