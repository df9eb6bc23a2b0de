"""`depth-estimation`: a depth for each pixel of a photo."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ptekit.frontend.execution.measures import COSINE, Outputs
from ptekit.frontend.records.image_steps import Size
from ptekit.frontend.records.processing.images import ProcessorMethod
from ptekit.frontend.records.processing.regions import Depth
from ptekit.frontend.sources.inputs.datasets import Kind
from ptekit.frontend.tasks.base.prepared import PreparedTask
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.base.task import Task
from ptekit.frontend.tasks.images.maps import find_resize
from ptekit.frontend.tasks.images.outputs import NamedOutputs
from ptekit.frontend.tasks.images.pictures import closing_lines, draw_depth, save_result
from ptekit.frontend.tasks.images.preparing import Head, prepare_image_task
from ptekit.frontend.tasks.images.running import Evaluator, FileRun

_HEADS = ("DepthEstimation",)
_DEPTH = "predicted_depth"
_MEANINGS = {"relative": ", where larger is nearer", "metric": " metres"}
_ANY_PHOTO = (64, 64)


@dataclass(frozen=True)
class DepthMap:
    runner: str
    # This is "relative" or "metric", if the model's config says which.
    kind: str | None
    height: int
    width: int
    least: float
    mean: float
    greatest: float
    picture: str | None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        meaning = _MEANINGS[self.kind] if self.kind else ""
        lines = [
            f"depth           from {self.least:.4g} to {self.greatest:.4g}{meaning}",
            f"mean            {self.mean:.4g}, over {self.height}x{self.width} pixels",
        ]
        return "\n".join([*lines, *closing_lines(self.runner, self.picture)])


def prepare(request: TaskRequest) -> PreparedTask:
    return prepare_image_task(request, _HEADS, _find_head)


def run(session: Session) -> DepthMap:
    file = FileRun(session)
    depth = _depth(file.processor, file.outputs, file.photo.size)
    picture = save_result(session.query.picture, partial(draw_depth, depth), {_DEPTH: depth.numpy()})
    height, width = file.photo.size
    return DepthMap(
        runner=session.runs_on,
        kind=session.record.settings["kind"],
        height=height,
        width=width,
        least=float(depth.min()),
        mean=float(depth.mean()),
        greatest=float(depth.max()),
        picture=picture,
    )


def _find_head(request: TaskRequest, processor: Any, outputs: Mapping[str, Any]) -> Head:
    names = NamedOutputs.read_by(lambda named: _depth(processor, named, _ANY_PHOTO), outputs)
    stated: Any = getattr(request.source.config, "depth_estimation_type", None)
    kind = stated if stated in _MEANINGS else None

    def depth_for(depth: Tensor, size: Size) -> Tensor:
        return _depth(processor, NamedOutputs({_DEPTH: depth}), size)

    resize = (
        find_resize(_DEPTH, outputs[_DEPTH], depth_for, lambda maps: maps[0]) if names == [_DEPTH] else None
    )
    first = resize or ProcessorMethod(type(processor).__name__, "post_process_depth_estimation")
    return Head(names, [first, Depth(kind)], settings={"kind": kind}, has_labels=False)


def _depth(processor: Any, outputs: NamedOutputs, size: Size) -> Tensor:
    # The size goes by position, as in the pipeline, since processors have different names for it.
    (result,) = processor.post_process_depth_estimation(outputs, [size])
    return result[_DEPTH].reshape(size)


def _compare(_session: Session, file: FileRun, processor: Any, outputs: NamedOutputs) -> Outputs:
    size = file.photo.size
    return Outputs(_depth(processor, outputs, size), _depth(file.processor, file.outputs, size))


TASK = Task(
    prepare,
    run,
    takes=Kind.PHOTO,
    draws=True,
    has_image_size=True,
    has_tokenizer=False,
    measure=COSINE,
    evaluator=partial(Evaluator, _HEADS, _compare),
)
