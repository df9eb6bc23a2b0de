"""Turns a conversation about a photo into tokens and images, with the model's own processor."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch

from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.frontend.records.image_steps import Resize, Size
from ptekit.frontend.records.task import PLACEHOLDER, TaskRecord
from ptekit.frontend.sources.inputs.photos import read_photo
from ptekit.frontend.sources.models.processors import describe_processor, rebuild_processor
from ptekit.frontend.tasks.base.vocabulary import Messages, Vocabulary

# The prompt for a photo that comes with none.
DESCRIBE = "Describe this image."


@dataclass(frozen=True)
class View:
    """What one call of the vision encoder takes: a whole photo, or one of its tiles."""

    height: int
    width: int
    # The token that stands for each of the encoder's features in a prompt.
    token: int
    # The settings with which the processor takes an image of this size as it is.
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> Size:
        return self.height, self.width

    @property
    def resize(self) -> Resize:
        return Resize(*self.size, interpolation="bicubic")

    def stretched(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.resize.apply(pixels, self.size).contiguous()


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    # Each image as bytes, by the positions that its rows take.
    images: Mapping[range, torch.Tensor] = field(default_factory=dict)

    def parts(self, chunk: int, positions: range) -> Iterator[range]:
        """Divides positions into the runner's calls, each of an image or of up to `chunk` tokens."""
        start = positions.start
        while start < positions.stop:
            image = next((span for span in self.images if span.stop > start), None)
            if image and start in image:
                part = image
            else:
                part = range(start, min(start + chunk, image.start if image else positions.stop))
            yield part
            start = part.stop


@dataclass(frozen=True)
class Prompter:
    processor: Any
    view: View
    # Whether a photo is stretched to the view's size. Otherwise the processor resizes, crops or tiles it.
    stretches: bool

    @classmethod
    def recorded(cls, vocabulary: Vocabulary, record: TaskRecord) -> Self:
        """Returns the prompter of a file, with its processor rebuilt from the record."""
        settings = record.settings
        processor = rebuild_processor(settings["processor"], vocabulary.as_given_at_export())
        return cls(processor, View(**settings["view"]), settings["stretches"])

    def settings(self) -> dict[str, Any]:
        """Returns what a file must record for `recorded`."""
        processor = describe_processor(self.processor)
        return {"processor": processor, "view": asdict(self.view), "stretches": self.stretches}

    def read(self, path: Path) -> torch.Tensor:
        pixels = read_photo(path, channels=3).pixels
        return self.view.stretched(pixels) if self.stretches else pixels

    def inputs(self, messages: Messages, photo: torch.Tensor | None, *, raw: bool = False) -> dict[str, Any]:
        """Returns the model's own inputs. If photos are stretched, this one must have the view's size."""
        settings = self.view.settings if self.stretches else {}
        return process(self.processor, messages, photo, raw=raw, **settings)

    def prompt(self, messages: Messages, photo: torch.Tensor | None, *, raw: bool = False) -> Prompt:
        """Returns what the file is given. A special token's name in a message stays text."""
        settings = self.view.settings if self.stretches else {"do_rescale": False, "do_normalize": False}
        processor, messages, texts = with_placeholders(self.processor, messages)
        if any(self.view.token in text for text in texts):
            raise UsageError("the prompt has the token that stands for an image: leave it out")
        inputs = process(processor, messages, photo, raw=raw, **settings)
        placeholder = processor.tokenizer.convert_tokens_to_ids(PLACEHOLDER)
        tokens: list[int] = []
        for token in inputs["input_ids"][0].tolist():
            tokens += texts.pop(0) if texts and token == placeholder else [token]
        if photo is None:
            return Prompt(tokens)
        if self.stretches:
            images = photo[None]
        else:
            images = (
                inputs["pixel_values"].reshape(-1, 3, *self.view.size).float().round().clamp(0, 255).byte()
            )
        places = [position for position, token in enumerate(tokens) if token == self.view.token]
        if not places or len(places) % len(images):
            raise UsageError(f"the processor gives {len(places)} image tokens for {len(images)} images")
        count = len(places) // len(images)
        ends = zip(places[::count], places[count - 1 :: count], strict=True)
        spans = [range(first, last + 1) for first, last in ends]
        return Prompt(tokens, dict(zip(spans, images[:, None].contiguous(), strict=True)))


def asking(text: str) -> Messages:
    return [{"role": "user", "content": text}]


def process(
    processor: Any, messages: Messages, photo: torch.Tensor | None, *, raw: bool = False, **settings: Any
) -> dict[str, Any]:
    """Calls a processor as transformers' pipeline does. The photo goes before the user's first text."""
    try:
        if raw or not processor.chat_template:
            text = "".join(message["content"] for message in messages)
            if photo is not None:
                # The first is for processors that expand a marker into their image tokens.
                text = f"{getattr(processor, 'boi_token', None) or processor.image_token}{text}"
            images = None if photo is None else [[photo]]
            return dict(processor(text=text, images=images, return_tensors="pt", **settings))
        conversation: list[dict[str, Any]] = [
            {"role": message["role"], "content": [{"type": "text", "text": message["content"]}]}
            for message in messages
        ]
        if photo is not None:
            first = next(message for message in conversation if message["role"] == "user")
            first["content"].insert(0, {"type": "image", "image": photo})
        return dict(
            processor.apply_chat_template(
                conversation,
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs=settings,
            )
        )
    except Exception as error:
        given = "the prompt" if photo is None else f"a photo of {photo.shape[1]}x{photo.shape[2]}"
        raise UsageError(f"{type(processor).__name__} fails on {given}: {first_line(error)}") from error


def with_placeholders(processor: Any, messages: Messages) -> tuple[Any, Messages, list[list[int]]]:
    """Replaces each message that names a special token, which a processor would take for that token.

    Returns a processor to which the placeholder is one token, the messages, and the replaced texts' tokens.
    """
    tokenizer = processor.tokenizer
    markers = [PLACEHOLDER, getattr(processor, "image_token", PLACEHOLDER)]
    replaced = []
    texts = []
    for message in messages:
        text = message["content"]
        as_text = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        as_markup = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False)
        if as_text != as_markup or any(str(marker) in text for marker in markers):
            texts.append(as_text)
            text = PLACEHOLDER
        replaced.append({**message, "content": text})
    if texts:
        processor = copy.copy(processor)
        processor.tokenizer = copy.deepcopy(tokenizer)
        processor.tokenizer.add_tokens(PLACEHOLDER, special_tokens=True)
    return processor, replaced, texts
