"""Runs texts through a task's file, or through the model that it came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.channels import announce
from ptekit.frontend.records.processing.text import Tokenize
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.base.task import Incomparable
from ptekit.frontend.tasks.text_heads.modules import TextHead
from ptekit.frontend.tasks.text_heads.passages import Passages
from ptekit.frontend.tasks.text_heads.windows import Window, windows_of

# The name of the method's third input, if it has one.
TOKEN_TYPES = "token_types"


class Reading(NamedTuple):
    """One call: its tokens, and its outputs without their batch axis."""

    window: Window
    outputs: Sequence[torch.Tensor]


@dataclass(frozen=True)
class Reader:
    tokenizer: Any
    step: Tokenize
    # It takes a window, and returns the method's outputs.
    call: Callable[[Window], Sequence[torch.Tensor]]

    def read(self, prompt: str, passage: str | None = None) -> list[Reading]:
        windows = windows_of(self.tokenizer, self.step, prompt, passage)
        readings = []
        for number, window in enumerate(windows, start=1):
            if len(windows) > 1:
                announce(f"reading part {number} of {len(windows)}")
            readings.append(Reading(window, [output[0].float() for output in self.call(window)]))
        return readings


def file_reader(session: Session) -> Reader:
    step = recorded_step(session.record)
    return Reader(session.vocabulary.tokenizer, step, partial(_call_file, session, step))


def model_reader(head: TextHead, tokenizer: Any, record: TaskRecord) -> Reader:
    """Returns a reader that gives the model all that its own tokenizer gives, in the file's windows."""
    step = replace(recorded_step(record), token_types=TOKEN_TYPES if gives_types(tokenizer) else None)
    return Reader(tokenizer, step, lambda window: tree_leaves(head(*window.inputs(step))))


def recorded_step(record: TaskRecord) -> Tokenize:
    return Tokenize(**record.settings["tokenize"])


def gives_types(tokenizer: Any) -> bool:
    return "token_type_ids" in tokenizer.model_input_names


def texts_of(session: Session, passages: Passages) -> list[tuple[str, ...]]:
    """Returns the texts of each input that the user's query makes."""
    return passages.paired(session.prompt, session.query.passages)


def _call_file(session: Session, step: Tokenize, window: Window) -> Sequence[torch.Tensor]:
    session.vocabulary.checked(window.ids)
    outputs = session.outputs("forward", *window.inputs(step))
    if any(output.isnan().any() for output in outputs):
        raise Incomparable("the file gives NaN")
    return outputs
