"""`token-classification`: the entities in a text, as transformers' pipeline finds them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from ptekit.exir_ext.verdict import require
from ptekit.frontend.execution.measures import TOP_1_AGREEMENT, Outputs
from ptekit.frontend.records.processing.scores import Softmax
from ptekit.frontend.records.processing.text import Entities, Tokenize
from ptekit.frontend.records.processing.text_heads import MergeEntities, SelectClasses
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.tasks import REACT_NATIVE
from ptekit.frontend.tasks.base.classes import labels_in, labels_of
from ptekit.frontend.tasks.base.prepared import PreparedTask
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.base.task import Task
from ptekit.frontend.tasks.text_heads.entities import OUTSIDE, Entity, find_entities
from ptekit.frontend.tasks.text_heads.loading import TOKEN_CLASSIFICATION, load_with_head
from ptekit.frontend.tasks.text_heads.modules import TextHead
from ptekit.frontend.tasks.text_heads.passages import NO_PASSAGES
from ptekit.frontend.tasks.text_heads.preparing import HeadPlan, context_of, prepare_head
from ptekit.frontend.tasks.text_heads.reading import Reading, file_reader, model_reader, texts_of
from ptekit.frontend.tasks.text_heads.windows import Window

_OUTPUTS = ("logits",)
_LONGEST_OVERLAP = 128


@dataclass(frozen=True)
class FoundEntities:
    runner: str
    text: str
    entities: list[Entity]

    def as_dict(self) -> dict[str, Any]:
        """Gives the pipeline's result under its `simple` strategy, and under its default of no grouping."""
        entities = [asdict(entity) for entity in self.entities]
        tokens = [token for entity in entities for token in entity.pop("tokens")]
        return {"runner": self.runner, "entities": entities, "tokens": tokens}

    def summary(self) -> str:
        lines = [self._line(entity) for entity in self.entities] or ["no entities"]
        return "\n".join([*lines, f"ran on          {self.runner}"])

    def _line(self, entity: Entity) -> str:
        place = f"{entity.start}:{entity.end}"
        words = self.text[entity.start : entity.end]
        return f"{entity.entity_group:<15} {entity.score:.4f}  {place:<11} {words}"


def prepare(request: TaskRequest) -> PreparedTask:
    model = load_with_head(request.source, TOKEN_CLASSIFICATION)
    context = context_of(request, model)
    head = TextHead(model, _OUTPUTS)
    plan = HeadPlan(
        module=head,
        reference=head,
        config=model.config,
        step=Tokenize(context, truncation="only_first", stride=min(context // 4, _LONGEST_OVERLAP)),
        passages=NO_PASSAGES,
        after=[Softmax(), Entities(ignore_labels=[OUTSIDE]), MergeEntities()],
        labels=labels_of(model.config),
    )
    if request.runner != REACT_NATIVE:
        return prepare_head(request, plan)
    prepared = prepare_head(request, _for_react_native(plan))
    require(
        len(prepared.methods["forward"].example) == 2, f"it needs token types, and {REACT_NATIVE} has none"
    )
    return prepared


def run(session: Session) -> FoundEntities:
    readings = _read_file(session)
    labels = labels_in(session, readings[0].outputs[0].shape[-1])
    labels = [labels[index] for index in session.record.settings.get("classes", range(len(labels)))]
    tokenizer = session.vocabulary.as_given_at_export()
    entities = find_entities(session.prompt, _own_logits(readings, session), labels, tokenizer)
    return FoundEntities(session.runs_on, session.prompt, entities)


class _Evaluator:
    """Gives the logits of a text's tokens from the model with its own tokenizer, and from the file."""

    def __init__(self, source: TaskModel) -> None:
        self._tokenizer = source.tokenizer
        self._head = TextHead(load_with_head(source, TOKEN_CLASSIFICATION), _OUTPUTS)

    def __call__(self, session: Session) -> Outputs:
        readings = model_reader(self._head, self._tokenizer, session.record).read(session.prompt)
        expected = _rows([(window, logits) for window, (logits,) in readings])
        return Outputs(expected, _rows(_own_logits(_read_file(session), session)))


TASK = Task(prepare, run, runners=(REACT_NATIVE,), measure=TOP_1_AGREEMENT, evaluator=_Evaluator)


def _read_file(session: Session) -> list[Reading]:
    (texts,) = texts_of(session, NO_PASSAGES)
    return file_reader(session).read(*texts)


def _own_logits(readings: Sequence[Reading], session: Session) -> list[tuple[Window, torch.Tensor]]:
    """Returns each window with the logits of the model's own classes, without those added for a runner."""
    classes = session.record.settings.get("classes", slice(None))
    return [(window, logits[:, classes]) for window, (logits,) in readings]


def _rows(windows: Sequence[tuple[Window, torch.Tensor]]) -> torch.Tensor:
    """Joins the logits of the text's tokens. Nothing reads those of special tokens."""
    return torch.cat([logits[window.positions_of(0)] for window, logits in windows])


class _Relabelled(TextHead):
    """Gives each of its classes the logit of one of the model's."""

    def __init__(self, model: Any, sources: Sequence[int]) -> None:
        super().__init__(model, _OUTPUTS)
        self.sources = torch.nn.Buffer(torch.tensor(sources))

    def results(self, inputs: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        return {"logits": super().results(inputs)["logits"].index_select(-1, self.sources)}


def _for_react_native(plan: HeadPlan) -> HeadPlan:
    """Gives the classes that react-native-executorch decodes: `O` first, and then BIOES tags."""
    own = plan.labels or ()
    sources = _as_bioes(own)
    labels = list(sources)
    classes = [labels.index(label) for label in own]
    head = plan.module if labels == own else _Relabelled(plan.module.model, list(sources.values()))
    after = [SelectClasses(classes), *plan.after]
    return replace(
        plan, module=head, reference=head, labels=labels, after=after, settings={"classes": classes}
    )


def _as_bioes(labels: Sequence[str]) -> dict[str, int]:
    """Returns BIOES labels, each with the index of the model's label that stands for it.

    That runner can close an entity only with `E-` or `S-`, so with BIO labels it would find none. If `S-` has
    the logit of `B-`, and `E-` that of `I-`, its best path is the best valid one under BIO.
    """
    indices = {label: index for index, label in enumerate(labels)}
    is_tagged = all(label == OUTSIDE or label.startswith(("B-", "I-", "E-", "S-")) for label in labels)
    require(
        OUTSIDE in indices and is_tagged and len(indices) == len(labels),
        f"{REACT_NATIVE} decodes only BIO or BIOES labels, such as O and B-PER, and it has {labels[-1]!r}",
    )
    sources = {OUTSIDE: indices[OUTSIDE]} | indices
    for kind in dict.fromkeys(label[2:] for label in labels if label != OUTSIDE):
        for tag, stand_ins in (("B", "IS"), ("I", "BE"), ("E", "IB"), ("S", "BI")):
            present = [indices[name] for other in tag + stand_ins if (name := f"{other}-{kind}") in indices]
            if present:
                sources[f"{tag}-{kind}"] = present[0]
    return sources
