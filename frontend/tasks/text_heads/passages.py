"""How many passages a task takes beside the prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from ptekit.exir_ext.errors import UsageError


@dataclass(frozen=True)
class Passages:
    least: int
    most: int | None
    # What the task takes, in words.
    wanted: str

    def paired(self, prompt: str, passages: Sequence[str]) -> list[tuple[str, ...]]:
        """Returns the prompt with each passage, or alone if there is none."""
        count = len(passages)
        if count < self.least or (self.most is not None and count > self.most):
            raise UsageError(
                f"the task takes {self.wanted}, and got {count or 'no'} passages: "
                "give a passage with --passage, or in a file, after the prompt and a tab"
            )
        for name, text in [("the prompt", prompt), *(("a passage", passage) for passage in passages)]:
            if not text.strip():
                raise UsageError(f"{name} is empty")
            try:
                text.encode()
            except UnicodeEncodeError:
                raise UsageError(f"{name} is not valid UTF-8") from None
        return [(prompt, passage) for passage in passages] or [(prompt,)]


NO_PASSAGES = Passages(0, 0, "one text")
