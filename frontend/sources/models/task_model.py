"""The model that a task starts from, with its tokenizer and its other files."""

import copy
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import torch

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.offload.mapped_files import Spill
from ptekit.exir_ext.verdict import require
from ptekit.frontend.records.task import CHAT_TEMPLATE
from ptekit.frontend.sources.models.cpp_tokenizer.saving import SavedTokenizer, serialize_tokenizer
from ptekit.frontend.sources.models.downloads import json_in, optional_file
from ptekit.frontend.sources.models.hubs import build_model, config_of, library_of, loading_from_hub
from ptekit.frontend.sources.models.lazy_checkpoints import weights_left_in_files
from ptekit.frontend.sources.models.processors import load_processor
from ptekit.frontend.sources.models.published.checkpoint import Checkpoint
from ptekit.frontend.sources.models.published.opening import open_checkpoint
from ptekit.frontend.sources.models.tokenizer import first_tokens, load_tokenizer

_MOST_CALIBRATION_LINES = 256


@dataclass
class TaskModel:
    # A hub's name with or without `hf:`, a folder, a transformers model, or one of sentence-transformers.
    given: Any
    # A hub's name, a folder or a transformers tokenizer. By default, the model's own is used.
    given_tokenizer: Any = None
    pretrained: bool = True
    # The dtype that the program computes in. The model is prepared and checked in float32 first.
    dtype: torch.dtype = torch.float32
    # A hub's name, a folder or a transformers processor. By default, the model's own is used.
    given_processor: Any = None

    def __post_init__(self) -> None:
        if self.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise UsageError(
                f"a task's dtype is torch.float32, torch.float16 or torch.bfloat16, not {self.dtype!r}"
            )
        is_model = self.is_named or self.is_sentence_transformer
        if not (is_model or isinstance(self.given, library_of("hf").PreTrainedModel)):
            raise UsageError(
                f"a task is for hf:NAME, a folder or a transformers model, not a {type(self.given).__name__}"
            )

    @property
    def is_named(self) -> bool:
        """Whether the model was given as a hub's name or a folder, and not as an object."""
        return isinstance(self.given, str | os.PathLike)

    @property
    def is_sentence_transformer(self) -> bool:
        """Whether the model was given as a SentenceTransformer or a CrossEncoder."""
        # The library is slow to import, and no object can be of its class until someone has imported it.
        library = sys.modules.get("sentence_transformers")
        return library is not None and isinstance(
            self.given, library.SentenceTransformer | library.CrossEncoder
        )

    @property
    def name(self) -> str:
        """The hub's name or the folder. It is empty for a model that was built in Python."""
        if self.is_named:
            return os.fspath(self.given).removeprefix("hf:")
        return "" if self.is_sentence_transformer else self.given.name_or_path

    @cached_property
    def published(self) -> Checkpoint | None:
        """The checkpoint, if the model is named and is quantized, a GGUF file or an adapter."""
        return open_checkpoint(self.name) if self.is_named else None

    @cached_property
    def config(self) -> Any:
        require(
            not self.is_sentence_transformer,
            f"it is a {type(self.given).__name__}, which is for feature-extraction or text-ranking",
        )
        if self.published:
            return self.published.config
        return config_of(self.name) if self.is_named else self.given.config

    @property
    def label(self) -> str:
        """The model's name in messages.

        It includes the architecture only once the config has been read, since an embedder may have no config.
        """
        name = self.name or "the model"
        return f"{name} ({self.config.model_type})" if "config" in vars(self) else name

    def model(self, auto_class: Any, *, is_lazy: bool = False) -> Any:
        """Returns a float32 model that the caller may change.

        `auto_class` is one of transformers' AutoModel classes. With `is_lazy`, the large weights are
        `LazyTensor`s. They stay in the checkpoint's files, or in temporary ones if they must be computed.
        """
        if not self.is_named:
            return shallow_copy(self.given).eval()
        announce(f"loading {self.name}")
        if self.pretrained and self.published:
            with loading_from_hub("hf", self.name, pretrained=True):
                return self.published.load(auto_class, Spill() if is_lazy else None).eval()
        if self.pretrained:
            # transformers would go on without this file if it could not fetch or parse it.
            json_in(self.name, "generation_config.json")
        is_lazy = is_lazy and not hasattr(self.config, "quantization_config")
        with (
            loading_from_hub("hf", self.name, self.pretrained),
            weights_left_in_files() if is_lazy else nullcontext(),
        ):
            return build_model(auto_class, self.name, self.config, self.pretrained, torch.float32).eval()

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self._tokenizer_source, self.label)

    @cached_property
    def _tokenizer_source(self) -> Any:
        # An embedder may have no config, so this takes the checkpoint only if the task has opened it.
        if self.given_tokenizer or not (checkpoint := vars(self).get("published")):
            return self.given_tokenizer or self.name
        with loading_from_hub("hf", self.name, pretrained=False):
            return checkpoint.tokenizer()

    def use_processor(self) -> Any:
        """Returns the processor of images and text. Its tokenizer and chat template become the model's."""
        if self.given_tokenizer is not None:
            raise UsageError("this task takes its tokenizer from a processor: give a processor in its place")
        processor = load_processor(self.given_processor or self.name, self.label)
        self.tokenizer = copy.copy(load_tokenizer(processor.tokenizer, self.label))
        self.tokenizer.chat_template = processor.chat_template
        return processor

    @cached_property
    def saved_tokenizer(self) -> SavedTokenizer:
        return serialize_tokenizer(self.tokenizer)

    def chat_settings(self) -> dict[str, Any]:
        """Returns what `ptekit run` needs to apply the chat template."""
        tokenizer = self.tokenizer
        named = self._tokenizer_source
        if not tokenizer.chat_template and isinstance(named, str | os.PathLike):
            # transformers has gone on without this file if it could not fetch it.
            optional_file(os.fspath(named).removeprefix("hf:"), "chat_template.jinja")
        return {
            "special_tokens": tokenizer.special_tokens_map,
            "has_chat_template": bool(tokenizer.chat_template),
        }

    def tokenizer_files(self) -> dict[str, bytes]:
        """Returns the files to save beside the program, each under the suffix of its name."""
        files = dict(self.saved_tokenizer.files)
        if self.tokenizer.chat_template:
            files[CHAT_TEMPLATE] = self.tokenizer.get_chat_template().encode()
        return files

    def rows_of_lines(self, texts: Sequence[str], length: int) -> list[torch.Tensor]:
        """Tokenizes the first non-empty lines for calibration, each to at most `length` tokens."""
        lines = (line for text in texts for line in text.splitlines() if line.strip())
        rows = [first_tokens(self.tokenizer, line, length) for line in islice(lines, _MOST_CALIBRATION_LINES)]
        if not any(rows):
            raise UsageError("the calibration text is empty")
        return [torch.tensor([row]) for row in rows if row]


def shallow_copy(model: Any) -> Any:
    """Returns a float32 copy with its own modules, buffers and configs. It shares float32 weights."""
    shared = {id(weight): weight for weight in model.parameters() if weight.dtype == torch.float32}
    return copy.deepcopy(model, shared).float()


def position_limit(config: Any) -> int | None:
    """Returns the number of positions that a model's text decoder supports, if its config says."""
    config = config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    # A model with relative positions may state -1.
    return limit if limit and limit > 0 else None
