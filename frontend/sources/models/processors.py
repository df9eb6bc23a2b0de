"""Loads the processor of a model of images with text, and rebuilds it from what a file records."""

import json
import os
from collections.abc import Mapping
from typing import Any

from ptekit.exir_ext.errors import PtekitError, UsageError, first_line
from ptekit.frontend.sources.models.downloads import json_in, optional_file
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.sources.models.tokenizer import NoTokenizer

_ADVICE = "Save one into its folder with save_pretrained, or pass one to ptekit.lower as `processor`"


def load_processor(given: Any, label: str) -> Any:
    """Returns the processor that `given` is, or that it names as a hub's model or a folder.

    `label` names the model in an error.
    """
    message = f"there is no processor of images and text for {label}"
    processor = given
    if given and isinstance(given, str | os.PathLike):
        try:
            processor = _from_hub(os.fspath(given).removeprefix("hf:"))
        except PtekitError:
            raise
        except ImportError as error:
            raise UsageError(f"cannot load the processor of {label}: {first_line(error)}") from error
        except Exception as error:
            raise NoTokenizer(f"{message}: {first_line(error)}\n{_ADVICE}") from error
    if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
        raise NoTokenizer(f"{message}. {_ADVICE}")
    return processor


def _from_hub(name: str) -> Any:
    # transformers would go on without these files if it could not fetch them.
    for file in ("processor_config.json", "chat_template.json", "tokenizer_config.json"):
        json_in(name, file)
    for file in ("chat_template.jinja", "tokenizer.json"):
        optional_file(name, file)
    return library_of("hf").AutoProcessor.from_pretrained(name, trust_remote_code=False)


def describe_processor(processor: Any) -> dict[str, Any]:
    """Returns, as JSON data, all of a processor but its vocabulary and its chat template."""
    settings = json.loads(processor.to_json_string())
    names = [name for name in processor.get_attributes() if isinstance(settings.get(name), dict)]
    parts = {
        name: {"class": type(getattr(processor, name)).__name__, "settings": settings.pop(name)}
        for name in names
    }
    tokenizer = processor.tokenizer
    tokens = {
        role: token
        for role, token in tokenizer.special_tokens_map.items()
        if role not in type(tokenizer).SPECIAL_TOKENS_ATTRIBUTES
    }
    tokens |= {f"{role}_id": getattr(tokenizer, f"{role}_id") for role in tokens}
    return {"class": type(processor).__name__, "settings": settings, "parts": parts, "tokens": tokens}


def rebuilt_copy(processor: Any) -> Any:
    """Returns the processor as it will be rebuilt from a file, which has only the tokenizer's plain form."""
    tokenizer = processor.tokenizer
    plain = library_of("hf").PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer)
    for role, token in tokenizer.special_tokens_map.items():
        setattr(plain, role, token)
    plain.chat_template = processor.chat_template
    return rebuild_processor(describe_processor(processor), plain)


def rebuild_processor(description: Mapping[str, Any], tokenizer: Any) -> Any:
    """Builds what `describe_processor` described, around a tokenizer that has the chat template."""
    transformers = library_of("hf")
    kinds_of_part = (transformers.ImageProcessingMixin, transformers.FeatureExtractionMixin)
    try:
        parts = {
            name: _library_class(part["class"], kinds_of_part).from_dict(part["settings"])
            for name, part in description["parts"].items()
        }
        # Processors read tokens such as `image_token` and `image_token_id` from a tokenizer's attributes.
        for role, token in description["tokens"].items():
            setattr(tokenizer, role, token)
        return _library_class(description["class"], (transformers.ProcessorMixin,)).from_dict(
            description["settings"], tokenizer=tokenizer, chat_template=tokenizer.chat_template, **parts
        )
    except (AttributeError, ImportError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"cannot rebuild the model's processor: {first_line(error)}") from error


def _library_class(name: str, kinds: tuple[type, ...]) -> Any:
    """Returns a class of transformers. The name comes from a file, so it must be of the expected kind."""
    found = getattr(library_of("hf"), name, None)
    if not (isinstance(found, type) and issubclass(found, kinds)):
        raise ValueError(f"{name} is no processor of this version of transformers")
    return found
