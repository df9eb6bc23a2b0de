"""The text that a decoder generates, as `ptekit run` streams and reports it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from ptekit.exir_ext.channels import stream
from ptekit.exir_ext.formatting import counted
from ptekit.frontend.tasks.base.session import Session

# A tokenizer decodes the first bytes of a character to this, until later tokens complete it.
_PARTIAL_CHARACTER = "\N{REPLACEMENT CHARACTER}"
# Where a reply stopped that the model did not end, for each value of `stopped_by`.
STOPS = {
    "max-tokens": "at --max-tokens",
    "max-length": "at the length in the model's generation config: pass --max-tokens for more",
    "context": "at the end of the file's context",
}


@dataclass
class Reply:
    runner: str
    text: str = ""
    prompt_tokens: int = 0
    tokens: list[int] = field(default_factory=list)
    # The speed excludes the first token, which waits for the program to load and for the prompt.
    tokens_per_second: float | None = None
    # This is "end", "max-tokens", "max-length" or "context".
    stopped_by: str = "end"

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        """Returns the lines that are printed after the text."""
        speed = f", {self.tokens_per_second:.1f} tokens/s" if self.tokens_per_second else ""
        lines = [
            f"\n\nran on          {self.runner}",
            f"generated       {counted(len(self.tokens), 'token')}{speed}",
        ]
        if self.stopped_by in STOPS:
            lines.append(f"stopped         {STOPS[self.stopped_by]}")
        return "\n".join(lines)


class ReplyWriter:
    """Adds tokens to a reply, and streams their text. It serves as a streamer for transformers' `generate`.

    A token's text may depend on the tokens before it, so `continued` has those of a prompt that it continues.
    """

    def __init__(self, session: Session, prompt_tokens: int = 0, continued: Sequence[int] = ()) -> None:
        self.reply = Reply(session.runs_on, prompt_tokens=prompt_tokens)
        self._vocabulary = session.vocabulary
        self._stops = session.record.stops
        self._prompt = list(continued)
        self._shown_length = len(self._vocabulary.decode(self._prompt))

    def put(self, tokens: torch.Tensor) -> None:
        """Takes tokens from `generate`: the prompt as a matrix, and then each new token as a vector."""
        if tokens.dim() == 1 and int(tokens) not in self._stops:
            self.reply.tokens.append(int(tokens))
            text = self._unshown_text()
            if not text.endswith(_PARTIAL_CHARACTER):
                self._show(text)

    def end(self) -> None:
        self._show(self._unshown_text())

    def _unshown_text(self) -> str:
        return self._vocabulary.decode(self._prompt + self.reply.tokens)[self._shown_length :]

    def _show(self, text: str) -> None:
        self.reply.text += text
        self._shown_length += len(text)
        stream(text)
