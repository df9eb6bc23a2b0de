"""Steps that call methods, for a task that takes more than one call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ptekit.frontend.records.processing.step import Step


@dataclass(frozen=True)
class Call(Step, name="call"):
    """Calls a method once. `inputs` says, for each of its inputs by name, what to give it."""

    method: str
    inputs: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Generate(Step, name="generate"):
    """Calls a decoder on the prompt, and then on each token that it chooses from the last row of logits.

    `inputs` says, for each of the method's inputs by name, what to give it. `start_tokens` come before the
    prompt, or are all of it. One call takes at most `chunk` tokens. The reply ends at one of the tokenizer's
    `stop_tokens`, or when there are `context` tokens in all. `config` is transformers' generation config.
    A call may start at an earlier position than the last one's end only if the decoder `can_rewind`, or at 0.
    """

    method: str
    context: int
    chunk: int
    inputs: Mapping[str, str] = field(default_factory=dict)
    start_tokens: Sequence[int] = ()
    config: Mapping[str, Any] = field(default_factory=dict)
    can_rewind: bool = True
