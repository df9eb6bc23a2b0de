"""`image-classification`: a photo's likeliest labels, scored as transformers' pipeline scores them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ptekit.exir_ext.verdict import require
from ptekit.frontend.execution.measures import Outputs
from ptekit.frontend.records.processing.scores import Softmax, TopK
from ptekit.frontend.sources.inputs.datasets import Kind
from ptekit.frontend.tasks import REACT_NATIVE
from ptekit.frontend.tasks.base.classes import Classification, activation_of, classify, measure_of
from ptekit.frontend.tasks.base.prepared import PreparedTask
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.base.task import Task
from ptekit.frontend.tasks.images.outputs import NamedOutputs
from ptekit.frontend.tasks.images.preparing import Head, prepare_image_task
from ptekit.frontend.tasks.images.running import Evaluator, FileRun

_HEADS = ("ImageClassification",)
_LABELS_GIVEN = 5


def prepare(request: TaskRequest) -> PreparedTask:
    return prepare_image_task(request, _HEADS, _find_head)


def run(session: Session) -> Classification:
    return classify(session, FileRun(session).outputs.logits[0], _LABELS_GIVEN)


def _find_head(request: TaskRequest, _processor: Any, outputs: Mapping[str, Any]) -> Head:
    activation = activation_of(request.source.config)
    require(
        request.runner != REACT_NATIVE or isinstance(activation, Softmax),
        f"its labels do not exclude each other, and {REACT_NATIVE} would apply a softmax to them",
    )
    count = min(_LABELS_GIVEN, outputs["logits"].shape[-1])
    return Head(["logits"], [activation, TopK(count)], settings={"activation": activation.step})


def _compare(_session: Session, file: FileRun, _processor: Any, expected: NamedOutputs) -> Outputs:
    return Outputs(expected.logits, file.outputs.logits)


TASK = Task(
    prepare,
    run,
    takes=Kind.PHOTO,
    has_image_size=True,
    has_tokenizer=False,
    runners=[REACT_NATIVE],
    measure_of=measure_of,
    evaluator=partial(Evaluator, _HEADS, _compare),
)
