"""Lets a process that is told to stop first remove its temporary files, or finish replacing files."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

# Windows has no SIGHUP.
_STOPPING = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


@contextmanager
def stopping_by_exception() -> Iterator[None]:
    """A signal that would kill the process raises `Stopped`. Any other is left alone."""

    def stop(number: int) -> None:
        raise Stopped(number)

    with _handled([each for each in _STOPPING if signal.getsignal(each) == signal.SIG_DFL], stop):
        yield


@contextmanager
def cleaning_up_first() -> Iterator[None]:
    """A signal still kills the process, but only once this block has unwound."""
    was_fatal = {each for each in _STOPPING if signal.getsignal(each) == signal.SIG_DFL}
    try:
        with stopping_by_exception():
            yield
    except Stopped as stopped:
        if stopped.number in was_fatal:
            signal.raise_signal(stopped.number)
        raise


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Signals take effect after the block."""
    arrived: list[int] = []
    try:
        # Python cannot put back a handler that it did not install.
        with _handled([each for each in _STOPPING if signal.getsignal(each) is not None], arrived.append):
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)


@contextmanager
def _handled(numbers: Iterable[int], handle: Callable[[int], None]) -> Iterator[None]:
    """Only the main thread may set handlers."""
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {each: signal.signal(each, lambda number, _: handle(number)) for each in numbers if is_main}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
