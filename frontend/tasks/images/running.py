"""Runs a photo through a task's file, or through the model in its own library."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.execution.measures import Outputs
from ptekit.frontend.records.preprocessing import Preprocessing
from ptekit.frontend.records.reader import Records
from ptekit.frontend.sources.inputs.photos import Photo, read_photo
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.base.task import Incomparable
from ptekit.frontend.tasks.images.feeding import Feed
from ptekit.frontend.tasks.images.model import load_model
from ptekit.frontend.tasks.images.outputs import NamedOutputs
from ptekit.frontend.tasks.images.pictures import check_picture
from ptekit.frontend.tasks.images.processors import load_processor, process, recorded_processor
from ptekit.frontend.tasks.images.sizes import InputSize


class FileRun:
    """One photo, with the file's outputs for it."""

    def __init__(self, session: Session) -> None:
        query = session.query
        record = session.record
        if query.photo is None or query.prompt is not None or query.language:
            raise UsageError(f"{session.program} is for {record.task}: give it a photo, and no text")
        if query.picture:
            check_picture(query.picture)
        self.path: Path = query.photo
        self._record = record
        preprocessing = Records(PteFile.open(session.program)).preprocessing
        self.feed = Feed(
            preprocessing or Preprocessing(refusal="the file does not record its steps"),
            InputSize.from_json(record.settings["size"]),
            record.settings["channels"],
            lambda: self.processor,
        )
        tensors = session.outputs("forward", self.feed.read(self.path))
        if any(tensor.isnan().any() for tensor in tensors):
            raise Incomparable("the file gives NaN")
        self.outputs = NamedOutputs(dict(zip(record.settings["outputs"], tensors, strict=True)))

    @cached_property
    def processor(self) -> Any:
        return recorded_processor(self._record)

    @cached_property
    def photo(self) -> Photo:
        return read_photo(self.path, self.feed.channels)


class Evaluator:
    """Gives a photo's result from the model with its own processor, and from the file.

    `compare` takes the session, the file's run, the model's processor, and the model's outputs.
    """

    def __init__(
        self,
        heads: Sequence[str],
        compare: Callable[[Session, FileRun, Any, NamedOutputs], Outputs],
        source: TaskModel,
    ) -> None:
        self._source = source
        self._compare = compare
        self._model = load_model(source, heads)
        self._processor: Any = None

    @torch.no_grad()
    def __call__(self, session: Session) -> Outputs:
        if self._processor is None:
            self._processor = load_processor(self._source, session.record)
        run = FileRun(session)
        outputs = self._model(**process(self._processor, run.photo.pixels))
        return self._compare(session, run, self._processor, NamedOutputs(outputs))
