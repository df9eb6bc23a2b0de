"""`object-detection`: the labels and boxes of the objects in a photo."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from ptekit.exir_ext.formatting import counted
from ptekit.exir_ext.verdict import Refusal
from ptekit.frontend.eager.detectors import NO_LABEL
from ptekit.frontend.execution.detections import DETECTION_AGREEMENT
from ptekit.frontend.execution.measures import Outputs
from ptekit.frontend.records.processing.images import ProcessorMethod, ScoredBoxes
from ptekit.frontend.sources.inputs.datasets import Kind
from ptekit.frontend.tasks import REACT_NATIVE
from ptekit.frontend.tasks.base.classes import label_at
from ptekit.frontend.tasks.base.prepared import PreparedTask
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.base.task import Task
from ptekit.frontend.tasks.images.boxes import QUERY_OUTPUTS, Found, find_scoring, post_process
from ptekit.frontend.tasks.images.outputs import NamedOutputs
from ptekit.frontend.tasks.images.pictures import closing_lines, draw_boxes, save_result
from ptekit.frontend.tasks.images.preparing import Head, prepare_image_task
from ptekit.frontend.tasks.images.react_native import Adapter
from ptekit.frontend.tasks.images.running import Evaluator, FileRun

_HEADS = ("ObjectDetection",)
# This is the default of transformers' pipeline.
_THRESHOLD = 0.5
_EDGES = ("xmin", "ymin", "xmax", "ymax")
_ANY_PHOTO = (64, 64)


@dataclass(frozen=True)
class DetectedObject:
    label: str
    score: float
    # The edges in the photo's pixels, under the pipeline's names for them.
    box: dict[str, int]

    def __str__(self) -> str:
        left, top, right, bottom = self.box.values()
        return f"{self.score:<16.4f}{self.label}, from ({left}, {top}) to ({right}, {bottom})"


@dataclass(frozen=True)
class Detections:
    runner: str
    threshold: float
    # These are in the pipeline's order.
    objects: list[DetectedObject]
    picture: str | None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        heading = f"{counted(len(self.objects), 'object')} with a score above {self.threshold:g}"
        best_first = sorted(self.objects, key=lambda found: -found.score)
        return "\n".join([heading, *map(str, best_first), *closing_lines(self.runner, self.picture)])


def prepare(request: TaskRequest) -> PreparedTask:
    return prepare_image_task(request, _HEADS, _find_head)


def run(session: Session) -> Detections:
    threshold = _THRESHOLD if session.query.threshold is None else session.query.threshold
    file = FileRun(session)
    found = _found_by_file(session, file, threshold)
    objects = []
    drawn = []
    for box, score, index in zip(
        found.boxes.int().tolist(), found.scores.tolist(), found.classes.tolist(), strict=True
    ):
        label = label_at(session, index)
        objects.append(DetectedObject(label, score, dict(zip(_EDGES, box, strict=True))))
        drawn.append((box, index, f"{label} {score:.0%}"))
    arrays = {name: column.numpy() for name, column in found._asdict().items()}
    picture = save_result(session.query.picture, partial(draw_boxes, file.photo.pixels, drawn), arrays)
    return Detections(session.runs_on, threshold, objects, picture)


def _find_head(request: TaskRequest, processor: Any, outputs: Mapping[str, Any]) -> Head:
    names = NamedOutputs.read_by(
        lambda named: post_process(processor, named, _ANY_PHOTO, _THRESHOLD), outputs
    )
    scoring = find_scoring(processor, outputs) if names == QUERY_OUTPUTS else None
    if request.runner == REACT_NATIVE:
        if scoring is None:
            raise Refusal(f"its {type(processor).__name__} finds boxes in a way that the file cannot repeat")
        # The runner suppresses boxes that overlap, whatever their classes, so a box's best class is enough.
        adapter = Adapter(Found._fields, scoring.best_of_each_query)
        return Head(names, [ScoredBoxes(_THRESHOLD)], adapter)
    if scoring is None:
        arguments = {"threshold": _THRESHOLD}
        return Head(
            names, [ProcessorMethod(type(processor).__name__, "post_process_object_detection", arguments)]
        )
    return Head(names, scoring.steps(outputs["logits"].shape[-1], _THRESHOLD))


def _found_by_file(session: Session, file: FileRun, threshold: float) -> Found:
    outputs = file.outputs
    if session.record.runner != REACT_NATIVE:
        return post_process(file.processor, outputs, file.photo.size, threshold)
    scale = (torch.tensor(file.photo.size) / torch.tensor(file.feed.size.usual)).flip(0).repeat(2)
    return Found(outputs.boxes * scale, outputs.scores, outputs.classes.long()).rows(
        outputs.scores > threshold
    )


def _compare(session: Session, file: FileRun, processor: Any, outputs: NamedOutputs) -> Outputs:
    expected = post_process(processor, outputs, file.photo.size, _THRESHOLD)
    actual = _found_by_file(session, file, _THRESHOLD)
    count = max(len(expected.scores), len(actual.scores), 1)
    return Outputs(_as_batch(expected, count), _as_batch(actual, count))


def _as_batch(found: Found, count: int) -> list[torch.Tensor]:
    """Returns the objects as the measure takes them: one image's, with rows added to make `count`."""
    missing = count - len(found.scores)
    return [
        torch.cat([column, column.new_full((missing, *column.shape[1:]), NO_LABEL)])[None] for column in found
    ]


TASK = Task(
    prepare,
    run,
    takes=Kind.PHOTO,
    draws=True,
    has_image_size=True,
    has_threshold=True,
    has_tokenizer=False,
    runners=[REACT_NATIVE],
    measure=DETECTION_AGREEMENT,
    evaluator=partial(Evaluator, _HEADS, _compare),
)
