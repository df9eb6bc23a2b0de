"""`text-ranking`: passages in the order of their relevance to a query, as a `CrossEncoder` scores them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from ptekit.exir_ext.formatting import counted
from ptekit.exir_ext.verdict import require
from ptekit.frontend.execution.measures import MEAN_SQUARED_ERROR, Outputs
from ptekit.frontend.records.processing.scores import Sigmoid, TakeOutput
from ptekit.frontend.records.processing.step import Step
from ptekit.frontend.records.processing.text import Tokenize
from ptekit.frontend.records.processing.text_heads import Rank
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.sources.models.tokenizer import ORDINARY_TEXTS
from ptekit.frontend.tasks.base.prepared import PreparedTask
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.base.task import Task
from ptekit.frontend.tasks.embedders.embedder import ModuleChain
from ptekit.frontend.tasks.embedders.loading import give_padding_tokens, lists_modules, load_sentence_model
from ptekit.frontend.tasks.embedders.tokenizing import default_prompt
from ptekit.frontend.tasks.text_heads.loading import SEQUENCE_CLASSIFICATION, require_head
from ptekit.frontend.tasks.text_heads.modules import SequenceHead, TextHead
from ptekit.frontend.tasks.text_heads.passages import Passages
from ptekit.frontend.tasks.text_heads.preparing import HeadPlan, context_of, prepare_head
from ptekit.frontend.tasks.text_heads.reading import Reading, file_reader, texts_of
from ptekit.frontend.tasks.text_heads.windows import PASSAGE, PROMPT, windows_of

_PASSAGES = Passages(1, None, "a query and one or more passages")
_OUTPUTS = ("logits",)
_ACTIVATIONS: dict[type, Step] = {torch.nn.Sigmoid: Sigmoid(), torch.nn.Identity: TakeOutput("logits")}
_PRINTED_WIDTH = 80


@dataclass(frozen=True)
class RankedPassage:
    # Its index among the passages that were given. These three have the names that `CrossEncoder.rank` gives.
    corpus_id: int
    score: float
    text: str
    # How many tokens the pair has beyond those that the file reads.
    truncated_tokens: int


@dataclass(frozen=True)
class Ranking:
    runner: str
    ranking: list[RankedPassage]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        lines = []
        for passage in self.ranking:
            text = _start_of(passage.text)
            cut = passage.truncated_tokens
            note = f" (truncated by {counted(cut, 'token')})" if cut else ""
            lines.append(f"{passage.score:<16.4f}[{passage.corpus_id}] {text}{note}")
        return "\n".join([*lines, f"ran on          {self.runner}"])


class _Scorer(ModuleChain):
    """Runs a cross-encoder's modules on its tokenizer's keywords."""

    def forward(self, **inputs: Any) -> Mapping[str, torch.Tensor]:
        return {"logits": self.run(inputs)["scores"].view(1, 1)}


class _LibraryScorer(TextHead):
    """The reference model, which is the `CrossEncoder` itself."""

    def results(self, inputs: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        return {"logits": self.model(inputs)["scores"].view(1, 1)}


def prepare(request: TaskRequest) -> PreparedTask:
    model = _load(request.source, request.wants_tokenizer)
    kind = type(model.activation_fn)
    require(kind in _ACTIVATIONS, f"its activation is {kind.__name__}, and not a sigmoid or the identity")
    backbone = model[0].model
    # The library may have changed the tokenizer, as it does for `do_lower_case` and `max_length`.
    tokenizer = request.source.tokenizer = model.tokenizer
    step = Tokenize(
        context_of(request, backbone),
        pair=(PROMPT, PASSAGE),
        prefix=default_prompt(model),
        truncation="longest_first",
        truncation_side=tokenizer.truncation_side,
    )
    if request.wants_tokenizer:
        _require_same_tokens(model, step)
    plan = HeadPlan(
        module=SequenceHead(_Scorer(list(model)), _OUTPUTS),
        reference=_LibraryScorer(model, _OUTPUTS),
        config=backbone.config,
        step=step,
        passages=_PASSAGES,
        after=[_ACTIVATIONS[kind], Rank()],
        settings={"activation": _ACTIVATIONS[kind].step},
    )
    return prepare_head(request, plan)


def run(session: Session) -> Ranking:
    has_sigmoid = session.record.settings["activation"] == Sigmoid.step
    passages = []
    for index, (window, (logit,)) in enumerate(_read_file(session)):
        score = float(logit.sigmoid() if has_sigmoid else logit)
        passages.append(RankedPassage(index, score, session.query.passages[index], window.truncated))
    return Ranking(session.runs_on, sorted(passages, key=lambda passage: -passage.score))


class _Evaluator:
    """Gives each passage's logit from `CrossEncoder.predict`, and from the file."""

    def __init__(self, source: TaskModel) -> None:
        self._model = _load(source, wants_tokenizer=True)
        self._model.tokenizer.split_special_tokens = True

    def __call__(self, session: Session) -> Outputs:
        self._model.max_seq_length = session.record.context
        expected = self._model.predict(
            texts_of(session, _PASSAGES),
            batch_size=1,
            activation_fn=torch.nn.Identity(),
            convert_to_tensor=True,
            show_progress_bar=False,
        )
        return Outputs(expected, torch.cat([reading.outputs[0] for reading in _read_file(session)]))


TASK = Task(prepare, run, takes_passages=True, measure=MEAN_SQUARED_ERROR, evaluator=_Evaluator)


def _start_of(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _PRINTED_WIDTH else f"{line[:_PRINTED_WIDTH]}..."


def _load(source: TaskModel, wants_tokenizer: bool) -> Any:
    if not lists_modules(source):
        require_head(source, SEQUENCE_CLASSIFICATION)
        # The library would score any language model by its logits of "yes" and "no".
        is_decoder = source.is_named and (source.config.architectures or [""])[0].endswith("ForCausalLM")
        require(not is_decoder, "it is a language model, with no head and no modules.json that give a score")
    model = load_sentence_model(source, wants_tokenizer, "CrossEncoder")
    count = model.num_labels
    require(count == 1, f"it has {count} labels, and ranking needs one score: use text-classification")
    give_padding_tokens(model)
    return model


def _require_same_tokens(model: Any, step: Tokenize) -> None:
    """Refuses a model whose pairs the library prepares otherwise than the step says."""
    step = replace(step, max_tokens=model.max_seq_length)
    for pair in zip(ORDINARY_TEXTS, reversed(ORDINARY_TEXTS), strict=True):
        expected = model.preprocess([pair], prompt=step.prefix or None)["input_ids"].flatten().tolist()
        require(
            windows_of(model.tokenizer, step, *pair)[0].ids == expected,
            "it prepares a pair in a way that its tokenizer does not describe, as with a chat template",
        )


def _read_file(session: Session) -> list[Reading]:
    reader = file_reader(session)
    return [reading for pair in texts_of(session, _PASSAGES) for reading in reader.read(*pair)]
