"""Between text and tokens, by the files beside a program."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.frontend.files import data_path
from ptekit.frontend.records.task import CHAT_TEMPLATE, PLACEHOLDER, TOKENIZER, TaskRecord
from ptekit.frontend.sources.inputs.text import read_text
from ptekit.frontend.sources.models.hubs import library_of


class Vocabulary:
    def __init__(self, program: Path, record: TaskRecord) -> None:
        self._record, self._template = record, data_path(program, CHAT_TEMPLATE)
        transformers, path = library_of("hf"), data_path(program, TOKENIZER)
        if not path.is_file():
            raise UsageError(
                f"there is no tokenizer for {program}: keep {path.name} beside it, as it was written"
            )
        try:
            # With these steps it gives transformers' tokens, where the model's own file would give others.
            contents = json.loads(path.read_bytes()) | record.settings.get("tokenizer_steps", {})
            self.tokenizer: Any = transformers.PreTrainedTokenizerFast(
                tokenizer_object=import_module("tokenizers").Tokenizer.from_str(json.dumps(contents)),
                truncation_side=record.settings.get("truncation_side", "right"),
            )
        except Exception as error:
            raise UsageError(f"cannot read the tokenizer {path}: {first_line(error)}") from error

    def encode(self, text: str, *, is_whole: bool = True) -> list[int]:
        """Even the name of a special token stays text. A whole text gets the marks that a model expects."""
        return self.checked(
            self.tokenizer.encode(text, add_special_tokens=is_whole, split_special_tokens=True)
        )

    def encode_chat(self, prompt: str) -> list[int]:
        """As a user's turn in the chat template."""
        own = self.encode(prompt, is_whole=False)
        if own == self._marked_up(prompt):
            return self._marked_up(self._turn(prompt))
        before, _, after = self._turn(PLACEHOLDER).partition(PLACEHOLDER)
        return [*self._marked_up(before), *own, *self._marked_up(after)]

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def chat_template(self) -> str:
        try:
            return read_text(self._template)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"cannot read the chat template {self._template}: {first_line(error)}"
            ) from error

    def _turn(self, prompt: str) -> str:
        template = self.chat_template()
        try:
            return self.tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}],
                chat_template=template,
                add_generation_prompt=True,
                tokenize=False,
                **self._record.settings["special_tokens"],
            )
        except Exception as error:
            raise UsageError(f"cannot use the chat template {self._template}: {first_line(error)}") from error

    def _marked_up(self, text: str) -> list[int]:
        return self.checked(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False))

    def checked(self, tokens: list[int]) -> list[int]:
        """A GPU would read past the end of its table."""
        if max(tokens, default=0) >= self._record.vocabulary:
            raise UsageError(
                f"the tokenizer gives token {max(tokens)}, and the model has {self._record.vocabulary}: "
                "is it another model's?"
            )
        return tokens
