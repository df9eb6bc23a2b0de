"""The record that describes a task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ptekit.exir_ext.errors import PtekitError
from ptekit.frontend.execution.measures import COSINE, Measure, Outputs
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.inputs.datasets import Kind
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.tasks.base.prepared import PreparedTask
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Answer, Session

# A function that runs a session's query through the model's own library and through the file.
Evaluator = Callable[[Session], Outputs]
# A function that calls a method by its name on a list of inputs, and returns its outputs.
MethodCall = Callable[[str, list[Any]], list[Any]]


class Incomparable(PtekitError):
    """The file has no outputs to compare for an input, which counts as the worst loss."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}: check it with `ptekit verify`")
        self.cause = cause


@dataclass(frozen=True)
class Task:
    """All that `export`, `verify` and `run` know of one task.

    Attributes:
        prepare: arranges the model as the methods of a program, each with a reference in the model's own
            library. It raises a `Refusal` for a model that does not suit the task.
        run: turns the user's text, photo or recording into inputs, calls the program's methods, and turns
            their outputs into an answer.
        computes_in_16_bits: whether `prepare` follows a dtype of float16 or bfloat16.
        takes: the kind of data that `run` takes.
        takes_passages: whether `run` takes further texts beside the prompt.
        chats: whether `run` takes several turns and a system message, if the model has a chat template.
        draws: whether `run` can draw its answer as a picture.
        has_image_size: whether `prepare` follows the request's image size.
        has_threshold: whether `run` follows the query's threshold.
        has_tokenizer: whether a tokenizer is saved beside the program.
        runners: the runners whose methods `prepare` can give.
        measure: the task's one definition of loss.
        measure_of: takes the place of `measure`, if the loss depends on what the file records.
        evaluator: loads the model with its own library, to get the outputs that `measure` compares. By
            default, those are the outputs of each call that `run` makes, and of that method's reference.
        reply_logits: for `quantize="auto"`, if one call does not give the outputs that `measure` compares.
            It takes a calibration call's inputs, and the float model's logits if it is to follow that reply.
    """

    prepare: Callable[[TaskRequest], PreparedTask]
    run: Callable[[Session], Answer]
    computes_in_16_bits: bool = False
    takes: Kind = Kind.TEXT
    takes_passages: bool = False
    chats: bool = False
    draws: bool = False
    has_image_size: bool = False
    has_threshold: bool = False
    has_tokenizer: bool = True
    runners: Sequence[str] = ()
    measure: Measure = COSINE
    measure_of: Callable[[TaskRecord], Measure] | None = None
    evaluator: Callable[[TaskModel], Evaluator] | None = None
    reply_logits: Callable[[TaskRecord, MethodCall, list[Any], Any], torch.Tensor] | None = None

    def measure_for(self, record: TaskRecord) -> Measure:
        return self.measure_of(record) if self.measure_of else self.measure
