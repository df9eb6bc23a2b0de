"""Groups labelled tokens into entities, as transformers' pipeline does under its `simple` strategy."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from ptekit.frontend.tasks.text_heads.windows import Window

# The label of a token that is in no entity.
OUTSIDE = "O"


# The fields of these two have the pipeline's names.
@dataclass(frozen=True)
class LabelledToken:
    entity: str
    score: float
    # Its position in its call.
    index: int
    word: str
    start: int
    end: int


@dataclass(frozen=True)
class Entity:
    entity_group: str
    score: float
    # This is decoded from the tokens. The text itself is between `start` and `end`, in characters.
    word: str
    start: int
    end: int
    tokens: Sequence[LabelledToken]


def find_entities(
    text: str, windows: Sequence[tuple[Window, torch.Tensor]], labels: Sequence[str], tokenizer: Any
) -> list[Entity]:
    """Returns a text's entities, from each of its windows with the logits of its tokens."""
    entities = [
        _entity(group, tokenizer)
        for window, logits in windows
        for group in _groups(_labelled(text, window, logits, labels, tokenizer))
    ]
    entities = [entity for entity in entities if entity.entity_group != OUTSIDE]
    return _merged(entities) if len(windows) > 1 else entities


def _labelled(
    text: str, window: Window, logits: torch.Tensor, labels: Sequence[str], tokenizer: Any
) -> Iterator[LabelledToken]:
    scores, classes = logits.softmax(-1).max(-1)
    for index in window.positions_of(0):
        token = window.tokens[index]
        is_unknown = token.id == tokenizer.unk_token_id
        word = text[token.start : token.end] if is_unknown else tokenizer.convert_ids_to_tokens(token.id)
        label = labels[int(classes[index])]
        yield LabelledToken(label, float(scores[index]), index, word, token.start, token.end)


def _groups(tokens: Iterable[LabelledToken]) -> list[list[LabelledToken]]:
    groups: list[list[LabelledToken]] = []
    for token in tokens:
        if groups and not token.entity.startswith("B-") and _kind(token) == _kind(groups[-1][-1]):
            groups[-1].append(token)
        else:
            groups.append([token])
    return groups


def _kind(token: LabelledToken) -> str:
    return token.entity[2:] if token.entity.startswith(("B-", "I-")) else token.entity


def _entity(tokens: Sequence[LabelledToken], tokenizer: Any) -> Entity:
    return Entity(
        entity_group=tokens[0].entity.split("-", 1)[-1],
        score=fmean(token.score for token in tokens),
        word=tokenizer.convert_tokens_to_string([token.word for token in tokens]),
        start=tokens[0].start,
        end=tokens[-1].end,
        tokens=tokens,
    )


def _merged(entities: Iterable[Entity]) -> list[Entity]:
    """Keeps the longest of the entities that overlap, and of those the likeliest."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda entity: entity.start):
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda rival: (rival.end - rival.start, rival.score))
        else:
            kept.append(entity)
    return kept
