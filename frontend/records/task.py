"""What a file records of the task that it was exported for."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from ptekit.exir_ext.decoder_style import DECODE, PREFILL

KEY = "ptekit_task_v1"
# The files beside a program have its name, with these in place of `.pte`.
TOKENIZER = ".tokenizer.json"
CPP_TOKENIZER = ".cpp_tokenizer.json"
SENTENCE_PIECE = ".spiece.model"
CHAT_TEMPLATE = ".chat_template.jinja"
TOKENIZER_CONFIG = ".tokenizer_config.json"
# This marks the place of the user's text in a recorded prompt.
PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"
# Files from earlier releases record only these keys of the generation config, among their other settings.
_EARLIER_GENERATION_SETTINGS = (
    "decoder_start_token_id",
    "forced_bos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
    "lang_to_id",
    "task_to_id",
    "no_timestamps_token_id",
)


@dataclass(frozen=True)
class TaskRecord:
    task: str
    # The most tokens that the KV cache, or an input, holds. These three are 0 for a task with no tokens.
    context: int = 0
    # The most tokens in one call.
    chunk: int = 0
    vocabulary: int = 0
    # The tokens that end a reply.
    stops: list[int] = field(default_factory=list)
    # What `ptekit run` needs for this task alone.
    settings: dict[str, Any] = field(default_factory=dict)
    # Whether the model was calibrated on tokens that ptekit chose, and not on the user's text.
    is_self_calibrated: bool = False
    # The runner whose methods the program has, or None for ptekit's own.
    runner: str | None = None

    @property
    def has_tokenizer(self) -> bool:
        """Whether a tokenizer is saved beside the program."""
        return self.vocabulary > 0

    @property
    def can_rewind(self) -> bool:
        """Whether a decoder may go back to any earlier position. Otherwise it can go back only to 0."""
        return self.settings.get("can_rewind", True)

    @property
    def generation(self) -> dict[str, Any]:
        """The model's generation config, as transformers writes it."""
        if "generation" in self.settings:
            return self.settings["generation"]
        config = {name: self.settings.get(name) for name in _EARLIER_GENERATION_SETTINGS}
        config["task"] = "transcribe" if config["task_to_id"] else None
        return {name: value for name, value in config.items() if value is not None}

    def original_of(self, method: str) -> str:
        """Returns the method whose computation and state this one has: `forward`, or else itself."""
        return "forward" if self.task == "text-generation" and method in (PREFILL, DECODE) else method

    def as_named_data(self) -> dict[str, bytes]:
        return {KEY: json.dumps(asdict(self)).encode()}
