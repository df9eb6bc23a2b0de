"""What a file tells an app of the way from a photo and a text to a reply."""

from dataclasses import replace
from typing import Any

from ptekit.frontend.records.preprocessing import Preprocessing
from ptekit.frontend.records.processing.calls import Generate
from ptekit.frontend.records.processing.images_with_text import ImagePrompt
from ptekit.frontend.records.processing.step import Processing
from ptekit.frontend.records.processing.text import Detokenize
from ptekit.frontend.records.task import PLACEHOLDER, TaskRecord
from ptekit.frontend.sources.models.image_processors import match_processor
from ptekit.frontend.tasks.vision_language.methods import TEXT_DECODER
from ptekit.frontend.tasks.vision_language.prompts import asking, with_placeholders
from ptekit.frontend.tasks.vision_language.views import Viewing, sample_photo

# The encoder takes levels from 0 to 255 in either dtype, and normalizes them itself.
_LEVELS = Preprocessing(mean=[0], std=[1 / 255])
_USERS_TEXT = -1


def photo_preprocessing(viewing: Viewing) -> Preprocessing:
    """Returns the steps that make one image of a photo."""
    prompter = viewing.prompter
    if prompter.stretches or viewing.most_tiles > 1:
        return replace(_LEVELS, steps=[prompter.view.resize])
    matched = match_processor(prompter.processor.image_processor, channels=3).preprocessing
    return matched if matched.refusal else replace(_LEVELS, steps=matched.steps)


def processing(viewing: Viewing, record: TaskRecord) -> Processing:
    inputs = {"embeddings": "the rows of one part or token", "position": "the number of rows before them"}
    generate = Generate(
        TEXT_DECODER,
        record.context,
        record.chunk,
        inputs,
        config=record.generation,
        can_rewind=record.can_rewind,
    )
    tiling = record.settings["processor"] if viewing.most_tiles > 1 else None
    return Processing(before=[_image_prompt(viewing, tiling)], after=[generate, Detokenize()])


def _image_prompt(viewing: Viewing, tiling: Any) -> ImagePrompt:
    prompter = viewing.whole_photo
    processor, messages, _ = with_placeholders(prompter.processor, asking(PLACEHOLDER))
    inputs = replace(prompter, processor=processor).inputs(messages, sample_photo(prompter.view.size))
    tokenizer = processor.tokenizer
    tokens = inputs["input_ids"][0].tolist()
    start = tokens.index(prompter.view.token)
    stop = len(tokens) - tokens[::-1].index(prompter.view.token)
    placeholder = tokenizer.convert_tokens_to_ids(PLACEHOLDER)
    marked = [_USERS_TEXT if token == placeholder else token for token in tokens]
    return ImagePrompt(
        before_image=tokenizer.decode(tokens[:start], clean_up_tokenization_spaces=False),
        after_image=tokenizer.decode(tokens[stop:], clean_up_tokenization_spaces=False),
        tokens_before_image=marked[:start],
        tokens_after_image=marked[stop:],
        image_rows=stop - start,
        tiling=tiling,
    )
