"""Channels by which a command observes work that happens deep inside the library."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec

Message = ParamSpec("Message")


class Channel(Generic[Message]):
    """A callable that passes its arguments to the current listener, or drops them if there is none."""

    def __init__(self) -> None:
        self._listener: ContextVar[Callable[Message, object] | None] = ContextVar("listener", default=None)

    def __call__(self, *args: Message.args, **kwargs: Message.kwargs) -> None:
        if listener := self._listener.get():
            listener(*args, **kwargs)

    @contextmanager
    def listening(self, listener: Callable[Message, object] | None) -> Iterator[None]:
        """Sets the listener for the duration of a block. None silences the channel."""
        token = self._listener.set(listener)
        try:
            yield
        finally:
            self._listener.reset(token)


# Carries a description of the current step, for a progress display.
announce: Channel[[str]] = Channel()
# Carries the share of a long job that is done, for a progress bar, and None once it has ended.
advance: Channel[[float | None]] = Channel()
# Carries a warning that the user should see before a long wait.
warn_early: Channel[[str]] = Channel()
# Carries a stage's name and its result, which is a program or anything that prints as text.
record_stage: Channel[[str, Any]] = Channel()
# Carries each value that an interpreter computes.
record_value: Channel[[Any]] = Channel()
# Carries what to show a user at a terminal, who is to type a line.
ask: Channel[[str]] = Channel()
# Carries the next piece of generated text, as soon as it is known.
stream: Channel[[str]] = Channel()
