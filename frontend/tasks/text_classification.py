"""`text-classification`: the labels of a text or a pair, scored as transformers' pipeline scores them."""

import torch

from ptekit.frontend.execution.measures import Outputs
from ptekit.frontend.records.processing.scores import TopK
from ptekit.frontend.records.processing.text import Tokenize
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.tasks.base.classes import Classification, activation_of, classify, labels_of, measure_of
from ptekit.frontend.tasks.base.prepared import PreparedTask
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.base.task import Task
from ptekit.frontend.tasks.text_heads.loading import SEQUENCE_CLASSIFICATION, load_with_head
from ptekit.frontend.tasks.text_heads.modules import SequenceHead, TextHead
from ptekit.frontend.tasks.text_heads.passages import Passages
from ptekit.frontend.tasks.text_heads.preparing import HeadPlan, context_of, prepare_head
from ptekit.frontend.tasks.text_heads.reading import Reader, file_reader, model_reader, texts_of
from ptekit.frontend.tasks.text_heads.windows import PASSAGE, PROMPT

_PASSAGES = Passages(0, 1, "a text, or a pair of texts")
_OUTPUTS = ("logits",)


def prepare(request: TaskRequest) -> PreparedTask:
    model = load_with_head(request.source, SEQUENCE_CLASSIFICATION)
    labels = labels_of(model.config)
    activation = activation_of(model.config)
    plan = HeadPlan(
        module=SequenceHead(model, _OUTPUTS),
        reference=TextHead(model, _OUTPUTS),
        config=model.config,
        step=Tokenize(context_of(request, model), pair=(PROMPT, PASSAGE)),
        passages=_PASSAGES,
        after=[activation, TopK(len(labels))],
        labels=labels,
        settings={"activation": activation.step},
    )
    return prepare_head(request, plan)


def run(session: Session) -> Classification:
    return classify(session, _logits(file_reader(session), session))


class _Evaluator:
    """Gives a text's logits from the model with its own tokenizer, and from the file."""

    def __init__(self, source: TaskModel) -> None:
        self._tokenizer = source.tokenizer
        self._head = TextHead(load_with_head(source, SEQUENCE_CLASSIFICATION), _OUTPUTS)

    def __call__(self, session: Session) -> Outputs:
        expected = _logits(model_reader(self._head, self._tokenizer, session.record), session)
        return Outputs(expected, _logits(file_reader(session), session))


TASK = Task(prepare, run, takes_passages=True, measure_of=measure_of, evaluator=_Evaluator)


def _logits(reader: Reader, session: Session) -> torch.Tensor:
    (texts,) = texts_of(session, _PASSAGES)
    (reading,) = reader.read(*texts)
    return reading.outputs[0]
