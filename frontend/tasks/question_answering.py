"""`question-answering`: the span of a passage that answers a question."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from ptekit.frontend.execution.measures import EXACT_MATCH, Outputs
from ptekit.frontend.records.processing.text import Tokenize
from ptekit.frontend.records.processing.text_heads import BestAnswer
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.tasks.base.prepared import PreparedTask
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.base.task import MethodCall, Task
from ptekit.frontend.tasks.text_heads.loading import QUESTION_ANSWERING, load_with_head
from ptekit.frontend.tasks.text_heads.modules import TextHead
from ptekit.frontend.tasks.text_heads.passages import Passages
from ptekit.frontend.tasks.text_heads.preparing import HeadPlan, context_of, prepare_head
from ptekit.frontend.tasks.text_heads.reading import Reader, file_reader, model_reader, texts_of
from ptekit.frontend.tasks.text_heads.spans import Span, best_answer
from ptekit.frontend.tasks.text_heads.windows import PASSAGE, PROMPT, passage_sequence

_PASSAGES = Passages(1, 1, "a question and one passage")
_OUTPUTS = ("start_logits", "end_logits")
# These are the pipeline's defaults, and those with which most models are trained.
_USUAL_CONTEXT = 384
_LONGEST_OVERLAP = 128


@dataclass(frozen=True)
class FoundAnswer:
    runner: str
    span: Span

    def as_dict(self) -> dict[str, Any]:
        return {"runner": self.runner, **asdict(self.span)}

    def summary(self) -> str:
        span = self.span
        lines = [
            span.answer,
            f"score           {span.score:.4f}",
            f"characters      {span.start}:{span.end}",
            f"ran on          {self.runner}",
        ]
        return "\n".join(lines)


def prepare(request: TaskRequest) -> PreparedTask:
    model = load_with_head(request.source, QUESTION_ANSWERING)
    context = context_of(request, model, _USUAL_CONTEXT)
    tokenizer = None if request.recorded else request.source.tokenizer
    # A model that pads on the left is trained with the passage first.
    is_passage_first = tokenizer is not None and tokenizer.padding_side == "left"
    step = Tokenize(
        context,
        pair=(PASSAGE, PROMPT) if is_passage_first else (PROMPT, PASSAGE),
        truncation="only_first" if is_passage_first else "only_second",
        stride=min(context // 2, _LONGEST_OVERLAP),
    )
    search = BestAnswer(None if tokenizer is None else tokenizer.cls_token_id)
    head = TextHead(model, _OUTPUTS)
    plan = HeadPlan(
        module=head,
        reference=head,
        config=model.config,
        step=step,
        passages=_PASSAGES,
        after=[search],
        settings={"answer": asdict(search)},
    )
    return prepare_head(request, plan)


def run(session: Session) -> FoundAnswer:
    span = _answer(file_reader(session), session)
    return FoundAnswer(session.runs_on, span)


class _Evaluator:
    """Gives the answer from the model with its own tokenizer, and from the file."""

    def __init__(self, source: TaskModel) -> None:
        self._tokenizer = source.tokenizer
        self._head = TextHead(load_with_head(source, QUESTION_ANSWERING), _OUTPUTS)

    def __call__(self, session: Session) -> Outputs:
        expected = _answer(model_reader(self._head, self._tokenizer, session.record), session)
        return Outputs(expected.answer, _answer(file_reader(session), session).answer)


def _start_and_end(_record: TaskRecord, call: MethodCall, inputs: list[Any], _expected: Any) -> torch.Tensor:
    """Returns two rows of logits, whose top classes are the answer's first and last token."""
    return torch.cat(call("forward", inputs))


TASK = Task(
    prepare, run, takes_passages=True, measure=EXACT_MATCH, evaluator=_Evaluator, reply_logits=_start_and_end
)


def _answer(reader: Reader, session: Session) -> Span:
    ((question, passage),) = texts_of(session, _PASSAGES)
    search = BestAnswer(**session.record.settings["answer"])
    return best_answer(passage, reader.read(question, passage), passage_sequence(reader.step), search)
