"""The calls on which a model of images with text is calibrated, and on which its loss is estimated."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ptekit.exir_ext.channels import announce
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.tasks.base.task import MethodCall
from ptekit.frontend.tasks.decoders.causal_checks import random_call
from ptekit.frontend.tasks.decoders.generation_config import GREEDY
from ptekit.frontend.tasks.vision_language.methods import TEXT_DECODER, TOKEN_EMBEDDING, VISION_ENCODER, Parts
from ptekit.frontend.tasks.vision_language.prompts import DESCRIBE, Prompt, Prompter, asking
from ptekit.frontend.tasks.vision_language.views import sample_photo

Call = tuple[torch.Tensor, ...]
# Each photo takes a reply from the model, and more would hardly change a scale.
_MOST_PHOTOS = 64
_REPLY_TOKENS = 48
_MEASURED_STEPS = 8
_RANDOM_TOKENS = 128


def images_of(paths: Sequence[Path], prompter: Prompter) -> list[torch.Tensor]:
    """Returns one image for each photo, or for an even spread of them if they are many."""
    images: list[torch.Tensor] = []
    for path in paths[:: math.ceil(len(paths) / _MOST_PHOTOS)]:
        announce(f"reading {path}")
        # Where there are several tiles, each photo gives the next one.
        tiles = list(prompter.prompt(asking(DESCRIBE), prompter.read(path)).images.values())
        images.append(tiles[-len(images) % len(tiles) - 1].clone())
    return images


@torch.no_grad()
def calls_with_replies(images: Sequence[torch.Tensor], parts: Parts, context: int) -> Iterator[Call]:
    """Yields the calls of all three methods for each image, with the model's own description of it."""
    prompter = parts.viewing.whole_photo
    for number, image in enumerate(images, start=1):
        announce(f"describing photo {number} of {len(images)}")
        inputs = prompter.inputs(asking(DESCRIBE), image[0])
        length = min(inputs["input_ids"].shape[1] + _REPLY_TOKENS, context + 1)
        tokens = parts.model.generate(**inputs, **GREEDY, max_length=length, max_new_tokens=None)[0].tolist()
        yield from _calls(Prompt(tokens[:context], prompter.prompt(asking(DESCRIBE), image[0]).images), parts)


def calls_without_data(parts: Parts, context: int) -> Iterator[Call]:
    """Yields the calls for a synthetic photo and random tokens, which show a layer's large inputs well."""
    prompter = parts.viewing.whole_photo
    prompt = prompter.prompt(asking(DESCRIBE), sample_photo(prompter.view.size))
    tokens, _ = random_call(parts.checks.vocabulary, position=0, count=_RANDOM_TOKENS)
    return _calls(Prompt([*prompt.tokens, *tokens[0].tolist()][:context], prompt.images), parts)


def _calls(prompt: Prompt, parts: Parts) -> Iterator[Call]:
    ((span, image),) = prompt.images.items()
    yield (image,)
    yield (torch.tensor([prompt.tokens[: span.start] + prompt.tokens[span.stop :]]),)
    rows = torch.cat(list(parts.rows(prompt)), 1)
    # Attention alone can be calibrated on more rows at once than a call of the file takes.
    yield rows if parts.decoder.can_rewind else rows[:, -parts.checks.chunk :], torch.tensor([0])


def tokens_around_image(prompter: Prompter) -> tuple[list[int], list[int]]:
    """Returns the tokens before and after the image in the prompt that `reply_logits` answers."""
    prompt = prompter.prompt(asking(DESCRIBE), sample_photo(prompter.view.size))
    (span,) = prompt.images
    return prompt.tokens[: span.start], prompt.tokens[span.stop :]


def reply_logits(
    record: TaskRecord, call: MethodCall, inputs: list[Any], expected: torch.Tensor | None
) -> torch.Tensor:
    """Returns the logits at each step of an image's greedy description, or of that in `expected`."""

    def embedded(tokens: list[int]) -> list[torch.Tensor]:
        return call(TOKEN_EMBEDDING, [torch.tensor([tokens])]) if tokens else []

    before, after = record.settings["tokens_around_image"]
    rows = torch.cat([*embedded(before), *call(VISION_ENCODER, inputs), *embedded(after)], 1)
    position = 0
    steps: list[torch.Tensor] = []
    while len(steps) < _MEASURED_STEPS and position + rows.shape[1] <= record.context:
        steps += call(TEXT_DECODER, [rows, torch.tensor([position])])
        position += rows.shape[1]
        token = int((steps[-1] if expected is None else expected[len(steps) - 1]).argmax())
        if token in record.stops:
            break
        (rows,) = embedded([token])
    return torch.cat(steps)
