"""Steps that fit a recording of any length to a speech model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ptekit.frontend.records.processing.step import Step


@dataclass(frozen=True)
class OverlappingWindows(Step, name="overlapping_windows"):
    """Cuts the samples into windows of up to `longest`, one every `stride`, until one reaches the end.

    Zeros are appended to a window of fewer than `shortest`. Each window is one call. Its logits are kept from
    row `first_frame`, except in the first window, to before row `end_frame`, except in the last. The kept
    rows of all windows are joined.
    """

    shortest: int
    longest: int
    stride: int
    first_frame: int
    end_frame: int


@dataclass(frozen=True)
class SequentialWindows(Step, name="sequential_windows"):
    """Takes the later steps on `longest` samples at a time, and joins the texts.

    If the recording is longer than that, the start tokens leave out `no_timestamps`. Each token after that
    one in the vocabulary is then a time, in steps of `samples_per_timestamp` from the start of the window,
    and times open and close each segment of text. If a window's last segment is left open, it is dropped, and
    the next window starts where the segment before it closed. Otherwise the next starts where this one ends.
    """

    longest: int
    no_timestamps: int | None
    samples_per_timestamp: int


@dataclass(frozen=True)
class ExtractFeatures(Step, name="extract_features"):
    """Computes `features` and their `mask` as transformers' feature extractor with this `config` does."""

    config: Mapping[str, Any]


@dataclass(frozen=True)
class StartTokens(Step, name="start_tokens"):
    """Gives the tokens that start a transcript, with the `choices` for each place.

    Where there are several, as for the language, the decoder is called on the tokens before, and the
    likeliest of those is taken. If `is_built_in`, the decoder's largest logit is always that next token, and
    never one that the generation config suppresses, so an app need give only the first.
    """

    choices: Sequence[Sequence[int]]
    is_built_in: bool
