"""A transformers model whose forward pass calls the three methods, so that `generate` can drive them."""

from dataclasses import replace

import torch

from ptekit.exir_ext.channels import announce
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.tasks.decoders.file_backed import Call, FileBackedLanguageModel
from ptekit.frontend.tasks.vision_language.methods import TEXT_DECODER, TOKEN_EMBEDDING, VISION_ENCODER
from ptekit.frontend.tasks.vision_language.prompts import Prompt


class FileBackedVisionLanguageModel(FileBackedLanguageModel):
    """It takes sequences that start with the tokens of `prompt`, and puts the images in their places."""

    def __init__(self, call: Call, record: TaskRecord, prompt: Prompt) -> None:
        # A chunk must not end within an image, so `_feed` takes all the new tokens and divides them itself.
        super().__init__(call, replace(record, chunk=record.context))
        self.prompt = prompt
        self._most_tokens = record.chunk
        self._pixel_dtype = getattr(torch, record.settings["pixel_dtype"])

    def _feed(self, tokens: list[int], position: int) -> torch.Tensor:
        images = self.prompt.images
        for part in self.prompt.parts(self._most_tokens, range(position, position + len(tokens))):
            if part in images:
                announce(f"encoding image {list(images).index(part) + 1} of {len(images)}")
                rows = self._call(VISION_ENCODER, images[part].to(self._pixel_dtype))
            else:
                rows = self._call(TOKEN_EMBEDDING, [tokens[part.start - position : part.stop - position]])
            logits = self._call(TEXT_DECODER, rows, [part.start])
        return logits
