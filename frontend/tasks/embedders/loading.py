"""Loads a model with sentence-transformers, so that every module and setting is the library's own."""

import copy
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import torch

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.verdict import require
from ptekit.frontend import patches
from ptekit.frontend.sources.models.checkpoints import refuse_gguf_or_adapter
from ptekit.frontend.sources.models.downloads import json_in, location_of, optional_file
from ptekit.frontend.sources.models.hubs import build_model, config_of, library_of, loading_from_hub
from ptekit.frontend.sources.models.task_model import TaskModel, shallow_copy
from ptekit.frontend.sources.models.tokenizer import NoTokenizer, load_tokenizer

_NO_CUSTOM_CODE = "and ptekit runs no code from a model's repository"
# What the models of each of the library's classes give.
_RESULTS = {"SentenceTransformer": "dense vector for a text", "CrossEncoder": "score for a pair of texts"}


def sentence_library() -> Any:
    try:
        return import_module("sentence_transformers")
    except ImportError as error:
        raise UsageError(
            "this task needs sentence-transformers: install ptekit with its `models` extra"
        ) from error


def load_sentence_model(source: TaskModel, wants_tokenizer: bool, kind: str = "SentenceTransformer") -> Any:
    """Returns a float32 model that the caller may change. `kind` names the library's class for it."""
    model_class = getattr(sentence_library(), kind)
    if source.is_sentence_transformer:
        _require_kind(source.given.model_type or "SentenceTransformer", kind)
        return shallow_copy(source.given).eval()
    _check_modules(source, kind)
    announce(f"loading {source.name or 'the model'}")
    with ExitStack() as stack:
        name = source.name
        if not name:
            name = stack.enter_context(tempfile.TemporaryDirectory())
            source.config.save_pretrained(name)
        stack.enter_context(loading_from_hub("hf", name, source.pretrained))
        if source.is_named:
            refuse_gguf_or_adapter(name)
        stack.enter_context(_loaders_replaced(source, wants_tokenizer))
        model = model_class(name, device="cpu", local_files_only=os.path.isdir(name))
    return model.float().eval()


def lists_modules(source: TaskModel) -> bool:
    """Says whether the model names its sentence-transformers modules, as a `modules.json` does."""
    return source.is_sentence_transformer or bool(source.name and optional_file(source.name, "modules.json"))


def give_padding_tokens(model: Any) -> None:
    """Gives each tokenizer a padding token. The library asks for one even where it never uses it."""
    for module in model.modules():
        tokenizer = getattr(module, "tokenizer", None) if hasattr(module, "processor") else None
        if tokenizer is not None and tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)


def _require_kind(kind: str, wanted: str) -> None:
    require(kind == wanted, f"it is a {kind}, which gives no {_RESULTS[wanted]}")


def _check_modules(source: TaskModel, kind: str) -> None:
    """Refuses what the library would replace with something else, or would ask to run."""
    if not lists_modules(source):
        require(hasattr(source.config.get_text_config(), "vocab_size"), "it is no model of text")
        return
    settings = json_in(source.name, "config_sentence_transformers.json") or {}
    _require_kind(settings.get("model_type", "SentenceTransformer"), kind)
    for entry in json_in(source.name, "modules.json"):
        is_complete = isinstance(entry, dict) and {"name", "path", "type"} <= entry.keys()
        require(is_complete, "each entry of its modules.json needs a name, a path and a type")
        module = entry["type"]
        folder = entry["path"]
        require(
            module.startswith("sentence_transformers."),
            f"its module {module} is custom code, {_NO_CUSTOM_CODE}",
        )
        if module.endswith(".Transformer"):
            # These raise an error for custom code, and for a file that cannot be fetched or parsed.
            config_of(location_of(source.name, folder))
            json_in(source.name, os.path.join(folder, "sentence_bert_config.json"))


@contextmanager
def _loaders_replaced(source: TaskModel, wants_tokenizer: bool) -> Iterator[None]:
    """Replaces the library's loaders, which check nothing, with ones that check each part of the model."""
    transformers = library_of("hf")
    load_weights = vars(transformers.PreTrainedModel)["from_pretrained"]
    load_processor = patches.PROCESSOR_LOADER.original()
    load_dense_config = patches.DENSE_CONFIG.original()

    def dense_config(*args: Any, **kwargs: Any) -> dict[str, Any]:
        """Refuses an activation that is not PyTorch's, which the library would replace with a Tanh."""
        config = load_dense_config(*args, **kwargs)
        activation = config.get("activation_function", "torch.")
        if not activation.startswith("torch."):
            raise UsageError(
                f"the activation {activation} of {source.label} is custom code, {_NO_CUSTOM_CODE}"
            )
        return config

    def backbone(model_class: Any, /, name: str, *, config: Any, subfolder: str = "", **_: Any) -> Any:
        if not source.is_named:
            return _given_backbone(source.given, model_class)
        with patches.MODEL_LOADER.applied(load_weights):
            return build_model(
                model_class, location_of(name, subfolder), config, source.pretrained, torch.float32
            )

    def processor(name: str, **settings: Any) -> Any:
        location = location_of(name, settings.get("subfolder", "")) if source.name else ""
        try:
            tokenizer = copy.deepcopy(load_tokenizer(source.given_tokenizer or location, source.label))
        except NoTokenizer:
            if wants_tokenizer:
                raise
            return _blank_tokenizer()
        if source.given_tokenizer is None:
            return load_processor(name, **settings)
        tokenizer.model_max_length = settings.get("model_max_length", tokenizer.model_max_length)
        return tokenizer

    with (
        patches.MODEL_LOADER.applied(classmethod(backbone)),
        patches.PROCESSOR_LOADER.applied(processor),
        patches.DENSE_CONFIG.applied(dense_config),
        patches.MODULE_FILE_DOWNLOAD.applied(_download),
    ):
        yield


def _download(name: str, filename: str, subfolder: str, **_: Any) -> str | None:
    return optional_file(name, filename if subfolder == "." else f"{subfolder}/{filename}")


def _given_backbone(model: Any, model_class: Any) -> Any:
    """Returns the part of the caller's model that the library would have loaded as `model_class`."""
    model = shallow_copy(model)
    model.config.use_cache = False
    for part in (model, model.base_model):
        if isinstance(part, model_class):
            return part
    return model.get_encoder() if model.config.is_encoder_decoder else model.base_model


def _blank_tokenizer() -> Any:
    """Returns a stub tokenizer, since the library needs one even when it is given only tokens."""
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    return library_of("hf").PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
