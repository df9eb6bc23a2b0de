"""Chooses tokens one after another, and streams their text."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from ptekit.exir_ext.channels import stream
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.wording import counted
from ptekit.frontend.running.text import Vocabulary

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


@dataclass
class Reply:
    runner: str
    text: str = ""
    prompt_tokens: int = 0
    tokens: list[int] = field(default_factory=list)
    # Of those after the first, which waits for the program to load and for the prompt.
    tokens_per_second: float | None = None
    # "end", "max-tokens" or "context".
    stopped_by: str = "end"

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        """What follows the text."""
        speed = f", {self.tokens_per_second:.1f} tokens/s" if self.tokens_per_second else ""
        stops = {"max-tokens": "at --max-tokens", "context": "at the end of the file's context"}
        lines = [
            f"\n\nran on          {self.runner}",
            f"generated       {counted(len(self.tokens), 'token')}{speed}",
            *([f"stopped         {stops[self.stopped_by]}"] if self.stopped_by in stops else []),
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class Embedding:
    runner: str
    embedding: list[float]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        return f"[{', '.join(f'{number:.7g}' for number in self.embedding)}]\nran on          {self.runner}"


class Writer:
    """Adds to a reply. `stops` are the tokens that end one."""

    def __init__(
        self, reply: Reply, vocabulary: Vocabulary, stops: Sequence[int], most: int | None, temperature: float
    ) -> None:
        self.reply, self._vocabulary, self._stops = reply, vocabulary, stops
        self._most, self._temperature = most or math.inf, temperature
        self._seconds: list[float] = []

    def continue_from(
        self,
        logits: torch.Tensor,
        advance: Callable[[int], torch.Tensor],
        room: int,
        prompt: Sequence[int] = (),
    ) -> None:
        """`advance` gives the logits after a token, and the cache has `room` for so many more.

        A token's text may depend on those before it, so the `prompt` is given if the reply continues that.
        """
        tokens = list(prompt)
        shown = len(self._vocabulary.decode(tokens))
        while (token := self._choose(logits)) not in self._stops:
            tokens.append(token)
            self.reply.tokens.append(token)
            if not (text := self._vocabulary.decode(tokens)).endswith(_UNFINISHED):
                shown += self._show(text[shown:])
            if len(self.reply.tokens) >= self._most or not room:
                self.reply.stopped_by = "max-tokens" if room else "context"
                break
            start = time.perf_counter()
            logits, room = advance(token), room - 1
            self._seconds.append(time.perf_counter() - start)
            self.reply.tokens_per_second = round(len(self._seconds) / sum(self._seconds), 2)
        self._show(self._vocabulary.decode(tokens)[shown:])

    def _choose(self, logits: torch.Tensor) -> int:
        if not logits.max().isfinite():
            raise PtekitError("the program gives logits that are not finite: check it with `ptekit verify`")
        if not self._temperature:
            return int(logits.argmax())
        return int(((logits - logits.max()).double() / self._temperature).softmax(-1).multinomial(1))

    def _show(self, text: str) -> int:
        self.reply.text += text
        stream(text)
        return len(text)
