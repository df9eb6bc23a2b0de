"""Lets a command watch work that goes on far below it. With nobody listening, a message is dropped."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec

Message = ParamSpec("Message")


class Channel(Generic[Message]):
    def __init__(self) -> None:
        self._listener: ContextVar[Callable[Message, object] | None] = ContextVar("listener", default=None)

    def __call__(self, *args: Message.args, **kwargs: Message.kwargs) -> None:
        if listener := self._listener.get():
            listener(*args, **kwargs)

    @contextmanager
    def listening(self, listener: Callable[Message, object] | None) -> Iterator[None]:
        token = self._listener.set(listener)
        try:
            yield
        finally:
            self._listener.reset(token)


# What is being done, for a progress display.
announce: Channel[[str]] = Channel()
# Something that the user should know before a long wait.
forewarn: Channel[[str]] = Channel()
# A stage's name and its outcome: a program, or anything that prints as text.
record_stage: Channel[[str, Any]] = Channel()
# Each value that an interpreter computes.
record_value: Channel[[Any]] = Channel()
# The next piece of a reply, as soon as it is known.
stream: Channel[[str]] = Channel()
