"""Finds the answer in a passage, as the question-answering pipeline of transformers 4.57 did."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ptekit.frontend.records.processing.text_heads import BestAnswer
from ptekit.frontend.tasks.text_heads.reading import Reading
from ptekit.frontend.tasks.text_heads.windows import Token


@dataclass(frozen=True)
class Span:
    answer: str
    score: float
    # Its place in the passage, in characters.
    start: int
    end: int


def best_answer(passage: str, readings: Sequence[Reading], sequence: int, step: BestAnswer) -> Span:
    """Returns the likeliest answer in any window. `sequence` says which text of the pair is the passage."""
    by_text: dict[str, Span] = {}
    for reading in readings:
        for span in _candidates(passage, reading, sequence, step):
            text = span.answer.lower()
            earlier = by_text.get(text)
            by_text[text] = replace(earlier, score=earlier.score + span.score) if earlier else span
    return max(by_text.values(), key=lambda span: span.score)


def _candidates(passage: str, reading: Reading, sequence: int, step: BestAnswer) -> Iterator[Span]:
    """Yields the likeliest spans of one window, the best first."""
    window = reading.window
    positions = window.positions_of(sequence)
    # A model points at the classifier token if the window has no answer, which lowers the spans' scores.
    competes = torch.tensor([token.id == step.classifier_token for token in window.tokens])
    competes[positions] = True
    starts, ends = (logits.where(competes, -torch.inf).softmax(-1)[positions] for logits in reading.outputs)

    is_allowed = torch.ones(len(positions), len(positions), dtype=torch.bool).triu().tril(step.max_tokens - 1)
    spans = is_allowed.nonzero()
    scores = starts[spans[:, 0]] * ends[spans[:, 1]]
    tokens = [window.tokens[position] for position in positions]
    for index in scores.argsort(descending=True, stable=True)[: step.candidates]:
        first, last = spans[index].tolist()
        start = _word_of(tokens[first], tokens)[0].start
        end = _word_of(tokens[last], tokens)[-1].end
        yield Span(passage[start:end], float(scores[index]), start, end)


def _word_of(token: Token, tokens: Sequence[Token]) -> list[Token]:
    return [token] if token.word is None else [other for other in tokens if other.word == token.word]
