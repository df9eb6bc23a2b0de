"""Converts between text and tokens, with the tokenizer and the chat template beside a program."""

import copy
import json
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.frontend.files import data_path
from ptekit.frontend.records.task import CHAT_TEMPLATE, PLACEHOLDER, TOKENIZER, TaskRecord
from ptekit.frontend.sources.inputs.text import read_text
from ptekit.frontend.sources.models.hubs import library_of

# A conversation. Each message has a `role` and a `content`, which is text.
Messages = Sequence[Mapping[str, str]]


class Vocabulary:
    def __init__(self, program: Path, record: TaskRecord) -> None:
        self._record = record
        self._template = data_path(program, CHAT_TEMPLATE)
        transformers = library_of("hf")
        path = data_path(program, TOKENIZER)
        if not path.is_file():
            raise UsageError(
                f"there is no tokenizer for {program}: keep {path.name} beside it, as it was written"
            )
        try:
            # With the recorded steps, the tokenizer gives transformers' tokens where the saved file would
            # not.
            contents = json.loads(path.read_bytes()) | record.settings.get("tokenizer_steps", {})
            self.tokenizer: Any = transformers.PreTrainedTokenizerFast(
                tokenizer_object=import_module("tokenizers").Tokenizer.from_str(json.dumps(contents)),
                truncation_side=record.settings.get("truncation_side", "right"),
            )
        except Exception as error:
            raise UsageError(f"cannot read the tokenizer {path}: {first_line(error)}") from error

    def encode(self, text: str, *, is_whole: bool = True) -> list[int]:
        """Tokenizes a text, in which even the name of a special token stays text.

        With `is_whole`, the special tokens that the model expects around a text are added.
        """
        return self.checked(
            self.tokenizer.encode(text, add_special_tokens=is_whole, split_special_tokens=True)
        )

    def encode_chat(self, messages: Messages) -> list[int]:
        """Tokenizes a conversation in the chat template, up to where the next reply starts.

        A message that names a special token, which must stay text, is tokenized apart from the template.
        Its number, between two placeholders, holds its place.
        """
        apart = {}
        marked = []
        for number, message in enumerate(messages):
            text = message["content"]
            tokens = self.encode(text, is_whole=False)
            if PLACEHOLDER in text or tokens != self._encode_markup(text):
                apart[str(number)] = tokens
                text = f"{PLACEHOLDER}{number}{PLACEHOLDER}"
            marked.append({**message, "content": text})
        parts = self._rendered(marked).split(PLACEHOLDER)
        rows = (apart[part] if index % 2 else self._encode_markup(part) for index, part in enumerate(parts))
        return [token for row in rows for token in row]

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def chat_template(self) -> str:
        try:
            return read_text(self._template)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"cannot read the chat template {self._template}: {first_line(error)}"
            ) from error

    def as_given_at_export(self) -> Any:
        """Returns a copy of the tokenizer with its special tokens, chat template and length limit."""
        settings = self._record.settings
        tokenizer = copy.deepcopy(self.tokenizer)
        for role, token in settings.get("special_tokens", {}).items():
            setattr(tokenizer, role, token)
        if self._template.is_file():
            tokenizer.chat_template = self.chat_template()
        tokenizer.model_max_length = settings.get("max_tokens") or tokenizer.model_max_length
        return tokenizer

    def _rendered(self, messages: Messages) -> str:
        template = self.chat_template()
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                add_generation_prompt=True,
                tokenize=False,
                **self._record.settings["special_tokens"],
            )
        except Exception as error:
            raise UsageError(f"cannot use the chat template {self._template}: {first_line(error)}") from error

    def _encode_markup(self, text: str) -> list[int]:
        """Tokenizes a text in which the names of special tokens stand for those tokens."""
        return self.checked(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False))

    def checked(self, tokens: list[int]) -> list[int]:
        """Returns the tokens, or refuses one for which a GPU would read past the embedding table."""
        if max(tokens, default=0) >= self._record.vocabulary:
            raise UsageError(
                f"the tokenizer gives token {max(tokens)}, and the model has {self._record.vocabulary}: "
                "is it another model's?"
            )
        return tokens
