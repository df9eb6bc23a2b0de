"""Steps from text to tokens, and from a text model's outputs to its answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ptekit.frontend.records.processing.step import Step


@dataclass(frozen=True)
class ChatTemplate(Step, name="chat_template"):
    """Renders the Jinja chat template, with `messages`, `add_generation_prompt` and these `variables`.

    If `messages` is null, it is the conversation so far, as objects with a `role` and a `content`. Otherwise
    the user's text takes the place of U+FFFC in it. `user_turn` is what the template gives for one user's
    turn, with U+FFFC for the text, so that an app with no Jinja can start a chat.
    """

    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    messages: Sequence[Mapping[str, Any]] | None = None
    user_turn: str | None = None


@dataclass(frozen=True)
class Tokenize(Step, name="tokenize"):
    """Tokenizes `prefix` and the text, or a pair of texts if `pair` says what they are, in their order.

    The tokens go to the input that `tokens` names. The input `mask` gets 1 for a token and 0 for padding, and
    `token_types` gets the tokenizer's type ids. With `add_special_tokens`, the tokenizer's post-processor is
    applied. With `split_special_tokens`, a special token's name in the user's text stays text.

    More than `max_tokens`, special ones included, are an error if `truncation` is null. Otherwise they are
    cut as Hugging Face's tokenizers do it. If `stride` is set, what was cut goes into further calls, which
    overlap by that many tokens. If `pad_to` is set, `pad_token` is appended up to that length.
    """

    max_tokens: int
    tokens: str = "tokens"
    mask: str | None = None
    token_types: str | None = None
    pair: Sequence[str] | None = None
    prefix: str = ""
    add_special_tokens: bool = True
    split_special_tokens: bool = True
    truncation: Literal["longest_first", "only_first", "only_second"] | None = None
    truncation_side: Literal["left", "right"] = "right"
    stride: int | None = None
    pad_to: int | None = None
    pad_token: int | None = None


@dataclass(frozen=True)
class Detokenize(Step, name="detokenize"):
    """Turns the tokens into text with the tokenizer's decoder."""

    skip_special_tokens: bool = True


@dataclass(frozen=True)
class Entities(Step, name="entities"):
    """Groups tokens into entities, as transformers' pipeline does under this `aggregation` strategy.

    Special tokens are left out, and each other token gets its likeliest label. Neighbours whose labels are
    equal but for `B-` and `I-` form one entity, and `B-` starts a new one. An entity's score is the mean of
    its tokens', and its place in the text is from their offsets. Those in `ignore_labels` are dropped.
    """

    aggregation: Literal["none", "simple", "first", "average", "max"] = "simple"
    ignore_labels: Sequence[str] = ("O",)


@dataclass(frozen=True)
class AnswerSpan(Step, name="answer_span"):
    """Finds the answer in the second text of the pair, from the outputs that `start` and `end` name.

    Each output gets a softmax over that text's tokens and the classifier token. The answer is the span of at
    most `max_tokens` of that text's tokens whose start and end have the largest product, which is its score.
    With `whole_words`, it is widened to whole words.
    """

    start: str = "start_logits"
    end: str = "end_logits"
    max_tokens: int = 15
    whole_words: bool = True
