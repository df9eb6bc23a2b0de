"""What an export asks of a task."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ptekit.exir_ext.decoder_style import DecoderStyle
from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.models.task_model import TaskModel

_SHORTEST_CONTEXT = 4


@dataclass(frozen=True)
class TaskRequest:
    task: str
    source: TaskModel
    # The most tokens that the program is to hold, if the user chose that.
    context: int | None = None
    quantize: str | None = None
    # A text, several texts, the paths of photos or recordings, or the inputs of each call.
    calibration: Any = None
    # Verifying a file needs no tokenizer.
    wants_tokenizer: bool = True
    # One of the task's `runners`, or None for ptekit's own methods.
    runner: str | None = None
    # The size of photos, in any form that `ptekit.lower` takes, if the user chose it.
    image_size: Any = None
    # What the file recorded, if the model is being prepared again to verify it.
    recorded: TaskRecord | None = None
    decoder_style: DecoderStyle = field(default_factory=DecoderStyle)

    @property
    def calibration_texts(self) -> list[str]:
        """The calibration as a list of texts, which is empty if it is anything but text."""
        given = [self.calibration] if isinstance(self.calibration, str) else self.calibration
        is_text = isinstance(given, list | tuple) and all(isinstance(text, str) for text in given)
        return list(given) if is_text else []

    @property
    def calibration_files(self) -> list[Path]:
        """The calibration as a list of files or folders, which is empty if it is anything else."""
        given = self.calibration if isinstance(self.calibration, list | tuple) else [self.calibration]
        return list(given) if all(isinstance(path, Path) for path in given) else []

    def context_or(self, default: int, *, limit: int | None) -> int:
        """Returns the context that was asked for, or else the default. `limit` is the model's own."""
        asked = self.context
        if asked is None:
            return min(default, limit or default)
        if isinstance(asked, bool) or not isinstance(asked, int) or asked < _SHORTEST_CONTEXT:
            raise UsageError(f"the context must be an integer, {_SHORTEST_CONTEXT} or more, not {asked!r}")
        if limit and asked > limit:
            raise UsageError(f"a context of {asked} is beyond the {limit} positions of {self.source.label}")
        return asked
