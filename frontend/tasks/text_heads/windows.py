"""Turns a text or a pair into the tokens of each call, as a `Tokenize` step says."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.records.processing.text import Tokenize

# The entries of `Tokenize.pair`.
PROMPT = "prompt"
PASSAGE = "passage"
_LONGER_CONTEXT = "or export with a larger --context"


class Token(NamedTuple):
    id: int
    type: int
    # Which text of the pair it is from, or None for a token that the tokenizer has added.
    sequence: int | None
    word: int | None
    # Its place in that text, in characters.
    start: int
    end: int


@dataclass(frozen=True)
class Window:
    """The tokens of one call."""

    tokens: Sequence[Token]
    # How many tokens truncation has dropped.
    truncated: int = 0

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    def positions_of(self, sequence: int) -> list[int]:
        return [position for position, token in enumerate(self.tokens) if token.sequence == sequence]

    def inputs(self, step: Tokenize) -> tuple[torch.Tensor, ...]:
        tokens = torch.tensor([self.ids])
        types = [torch.tensor([[token.type for token in self.tokens]])] if step.token_types else []
        return tokens, torch.ones_like(tokens), *types


def windows_of(tokenizer: Any, step: Tokenize, prompt: str, passage: str | None = None) -> list[Window]:
    """Returns one window, or if the step has a stride, as many as it takes to cover a long text."""
    texts = [step.prefix + prompt]
    if passage is not None:
        texts.insert(passage_sequence(step), passage)
    tokens = _tokenize(tokenizer, texts)
    present = {token.sequence for token in tokens}
    for sequence in range(len(texts)):
        if sequence not in present:
            is_passage = passage is not None and sequence == passage_sequence(step)
            raise UsageError(f"the {PASSAGE if is_passage else PROMPT} has no tokens")
    if len(tokens) <= step.max_tokens:
        return [Window(tokens)]
    if step.stride is not None:
        sequence = 0 if passage is None else passage_sequence(step)
        return _sliding(Window(tokens), sequence, step.max_tokens, step.stride)
    if step.truncation is None:
        raise UsageError(
            f"the text has {len(tokens)} tokens, and the file's context is {step.max_tokens}: "
            f"shorten it, {_LONGER_CONTEXT}"
        )
    kept = _tokenize(tokenizer, texts, truncation=step.truncation, max_length=step.max_tokens)
    return [Window(kept, len(tokens) - len(kept))]


def passage_sequence(step: Tokenize) -> int:
    """Says which text of a pair is the passage."""
    return (step.pair or ()).index(PASSAGE)


def _tokenize(tokenizer: Any, texts: Sequence[str], **options: Any) -> list[Token]:
    (encoding,) = tokenizer(*texts, split_special_tokens=True, verbose=False, **options).encodings
    columns = zip(
        encoding.ids,
        encoding.type_ids,
        encoding.sequence_ids,
        encoding.word_ids,
        encoding.offsets,
        strict=True,
    )
    return [
        Token(number, kind, sequence, word, *offsets) for number, kind, sequence, word, offsets in columns
    ]


def _sliding(whole: Window, sequence: int, length: int, overlap: int) -> list[Window]:
    """Slides over one text's tokens. Each window has all the others around its part of those."""
    positions = whole.positions_of(sequence)
    before = whole.tokens[: positions[0]]
    text = whole.tokens[positions[0] : positions[-1] + 1]
    after = whole.tokens[positions[-1] + 1 :]
    room = length - len(before) - len(after)
    if room <= overlap:
        raise UsageError(
            f"the prompt leaves room for {max(room, 0)} of the file's {length} tokens, and the parts of a "
            f"long text overlap by {overlap}: shorten it, {_LONGER_CONTEXT}"
        )
    starts = range(0, len(text) - overlap, room - overlap)
    return [Window([*before, *text[start : start + room], *after]) for start in starts]
