"""The step that lays out a prompt about a photo."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ptekit.frontend.records.processing.step import Step


@dataclass(frozen=True)
class ImagePrompt(Step, name="image_prompt"):
    """Makes a user's turn of three parts: the text `before_image`, the prepared photo, and `after_image`.

    The user's text takes the place of U+FFFC. The two texts hold every special token, so the tokenizer must
    add none. `tokens_before_image` and `tokens_after_image` are the same as tokens, with -1 for the user's
    text. Tokens go through `token_embedding`, and the photo through `vision_encoder`, which gives
    `image_rows` rows. The decoder is given each part's rows in turn, and an image's in one call.

    If `tiling` is not null, it is the config of transformers' processor, which also cuts a large photo into
    tiles of the encoder's size, with text between them. `ptekit run` gives each of those as an image. The
    three parts here are that processor's layout for one tile, which shows the model less detail.
    """

    before_image: str
    after_image: str
    tokens_before_image: Sequence[int]
    tokens_after_image: Sequence[int]
    image_rows: int
    tiling: Mapping[str, Any] | None = None
