"""The model that a task starts from, with its tokenizer and its other files."""

import copy
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import PtekitError, UsageError, first_line
from ptekit.frontend.hubs import built, library_of, loading
from ptekit.frontend.tasks.record import CHAT_TEMPLATE, TOKENIZER

_MOST_LINES = 256


@dataclass
class Source:
    # A hub's name with or without `hf:`, a folder, or a transformers model.
    given: Any
    # The same, or a transformers tokenizer. By default, it is the model's.
    given_tokenizer: Any = None
    pretrained: bool = True
    # What the program is to compute in. The model is arranged and checked in float32 first.
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if self.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise UsageError(
                f"a task's dtype is torch.float32, torch.float16 or torch.bfloat16, not {self.dtype!r}"
            )
        if not (self._is_named or isinstance(self.given, library_of("hf").PreTrainedModel)):
            raise UsageError(
                f"a task is for hf:NAME, a folder or a transformers model, not a {type(self.given).__name__}"
            )

    @property
    def _is_named(self) -> bool:
        return isinstance(self.given, str | os.PathLike)

    @property
    def name(self) -> str:
        """Empty for a model that was built in Python."""
        return os.fspath(self.given).removeprefix("hf:") if self._is_named else self.given.name_or_path

    @cached_property
    def config(self) -> Any:
        if not self._is_named:
            return self.given.config
        with loading("hf", self.name, pretrained=False) as transformers:
            return transformers.AutoConfig.from_pretrained(self.name)

    @property
    def label(self) -> str:
        return f"{self.name or 'the model'} ({self.config.model_type})"

    def unsuited(self, task: str, cause: str) -> PtekitError:
        return UsageError(f"{self.label} does not suit {task}: {cause}")

    def model(self, kind: Any) -> Any:
        """In float32, and ours to change. `kind` is one of transformers' AutoModel classes."""
        if not self._is_named:
            return shallow_copy(self.given).eval()
        announce(f"loading {self.name}")
        with loading("hf", self.name, self.pretrained):
            if not self.pretrained:
                return built(kind, self.name, self.config, False, torch.float32).eval()
            model, found = kind.from_pretrained(self.name, dtype=torch.float32, output_loading_info=True)
        # No task uses BERT's pooler, which many checkpoints leave out.
        if lacking := sorted(name for name in found["missing_keys"] if "pooler." not in name):
            raise UsageError(
                f"{self.label} has no weights for {lacking[0]}, which {type(model).__name__} needs"
            )
        return model.eval()

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer: Any = self.given_tokenizer or self.name
        lacking = f"there is no tokenizer for {self.label}"
        advice = "Save one into its folder with save_pretrained, or name one with --tokenizer"
        if tokenizer and isinstance(tokenizer, str | os.PathLike):
            try:
                tokenizer = library_of("hf").AutoTokenizer.from_pretrained(
                    os.fspath(tokenizer).removeprefix("hf:")
                )
            except Exception as error:
                raise UsageError(f"{lacking}: {first_line(error)}\n{advice}") from error
        # With no files, transformers makes one that knows only its special tokens.
        if not hasattr(tokenizer, "get_vocab") or len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
            raise UsageError(f"{lacking}. {advice}")
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UsageError(
                f"the tokenizer of {self.label}, {type(tokenizer).__name__}, has no tokenizer.json form"
            )
        return tokenizer

    def tokenizer_files(self) -> dict[str, bytes]:
        """By what ends their names."""
        plain = copy.deepcopy(self.tokenizer.backend_tokenizer)
        plain.no_truncation()
        plain.no_padding()
        template = {CHAT_TEMPLATE: self.tokenizer.get_chat_template()} if self.tokenizer.chat_template else {}
        return {suffix: text.encode() for suffix, text in {TOKENIZER: plain.to_str(), **template}.items()}

    def rows_of_lines(self, texts: Sequence[str], length: int) -> list[torch.Tensor]:
        """The tokens of each line, to calibrate on."""
        lines = [line for text in texts for line in text.splitlines() if line.strip()][:_MOST_LINES]
        return [torch.tensor([self.tokenizer(line)["input_ids"][:length]]) for line in lines]

    def path_of(self, file: str) -> str | None:
        """Of another file in the model's folder, if it has that one."""
        try:
            return library_of("hf").utils.cached_file(self.name, file) if self.name else None
        except OSError:
            return None

    def json_in(self, file: str) -> Any:
        if not (path := self.path_of(file)):
            return None
        try:
            with open(path, "rb") as contents:
                return json.load(contents)
        except ValueError as error:
            raise UsageError(f"cannot read {file} of {self.label}: {first_line(error)}") from error


def shallow_copy(model: Any) -> Any:
    """In float32, with modules, buffers and configurations of its own. It shares what weights it can."""
    shared = {id(weight): weight for weight in model.parameters() if weight.dtype == torch.float32}
    return copy.deepcopy(model, shared).float()


def narrow(models: Sequence[torch.nn.Module], dtype: torch.dtype) -> None:
    """Gives them new weights, tied as before. `Module.to` would change those shared with the caller."""
    made: dict[torch.Tensor, torch.Tensor] = {}
    for module in dict.fromkeys(module for model in models for module in model.modules()):
        for name, old in [
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ]:
            # transformers keeps rotary frequencies in float32 too.
            if old.dtype == torch.float32 and "inv_freq" not in name:
                if old not in made:
                    new = old.detach().to(dtype)
                    made[old] = torch.nn.Parameter(new) if isinstance(old, torch.nn.Parameter) else new
                setattr(module, name, made[old])


def context_for(source: Source, asked: int | None, usual: int, limit: int | None) -> int:
    if asked is None:
        return min(usual, limit or usual)
    if isinstance(asked, bool) or not isinstance(asked, int) or asked < 4:
        raise UsageError(f"the context must be a whole number, 4 or more, not {asked!r}")
    if limit and asked > limit:
        raise UsageError(f"a context of {asked} is beyond the {limit} positions of {source.label}")
    return asked


def position_limit(config: Any) -> int | None:
    config = config.get_text_config(decoder=True)
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)


def stop_tokens(model: Any) -> list[int]:
    stops = getattr(model.generation_config, "eos_token_id", None)
    return [stops] if isinstance(stops, int) else list(stops or ())
