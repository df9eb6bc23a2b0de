"""The record that describes a task."""

from collections.abc import Callable
from dataclasses import dataclass

from ptekit.frontend.tasks.base.prepared import PreparedTask
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Answer, Session


@dataclass(frozen=True)
class Task:
    """All that `export`, `verify` and `run` know of one task.

    Attributes:
        prepare: arranges the model as the methods of a program, each with a reference in the model's own
            library. It raises a `Refusal` for a model that does not suit the task.
        run: turns the user's text or recording into inputs, calls the program's methods, and turns their
            outputs into an answer.
        computes_in_16_bits: whether `prepare` follows a dtype of float16 or bfloat16.
    """

    prepare: Callable[[TaskRequest], PreparedTask]
    run: Callable[[Session], Answer]
    computes_in_16_bits: bool = False
