"""Lets a process that is told to stop first remove its temporary files, or finish replacing files."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

# Windows has no SIGHUP.
_STOPPING = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Stopped(KeyboardInterrupt):
    """The process received the signal with this number, which would have killed it."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


@contextmanager
def stopping_by_exception() -> Iterator[None]:
    """Makes a signal that would kill the process raise `Stopped`. Other handlers are left alone."""

    def stop(number: int) -> None:
        raise Stopped(number)

    with _handled(_fatal_signals(), stop):
        yield


@contextmanager
def cleaning_up_first() -> Iterator[None]:
    """Lets a signal kill the process only once this block has unwound."""
    was_fatal = _fatal_signals()
    try:
        with stopping_by_exception():
            yield
    except Stopped as stopped:
        if stopped.number in was_fatal:
            signal.raise_signal(stopped.number)
        raise


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delays signals until the block has ended."""
    arrived: list[int] = []
    # Python cannot put back a handler that it did not install.
    restorable = [number for number in _STOPPING if signal.getsignal(number) is not None]
    try:
        with _handled(restorable, arrived.append):
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)


def _fatal_signals() -> list[signal.Signals]:
    """Returns the stopping signals that have no handler, and so would kill the process."""
    return [number for number in _STOPPING if signal.getsignal(number) == signal.SIG_DFL]


@contextmanager
def _handled(numbers: Iterable[int], handle: Callable[[int], None]) -> Iterator[None]:
    """Handles the signals during the block. It does nothing outside the main thread, which alone may."""
    earlier = {}
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            earlier[number] = signal.signal(number, lambda received, _: handle(received))
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
