"""Support for forked children: a lock that stays usable after a fork, and a way to detect a fork."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ContextDecorator


class ProcessLock(ContextDecorator):
    """A re-entrant lock for the threads of one process. It can also decorate a function.

    Only the forking thread lives on in a child, so a lock that another thread held would never be released
    there. The child gets a free lock instead, and then calls `after_fork`, which must be a bound method. The
    lock does not keep that method's object alive.
    """

    def __init__(self, after_fork: Callable[[], None] | None = None) -> None:
        self._lock = threading.RLock()
        self._after_fork = weakref.WeakMethod(after_fork) if after_fork else None
        # Whether this process was forked while another thread held the lock.
        self.was_abandoned = False
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def reset_after_fork(self) -> None:
        """Makes the lock usable in the child of a fork, and calls `after_fork`."""
        self.was_abandoned = not self._lock.acquire(blocking=False)
        if self.was_abandoned:
            self._lock = threading.RLock()
        else:
            self._lock.release()
        if self._after_fork and (after_fork := self._after_fork()):
            after_fork()


_locks: weakref.WeakSet[ProcessLock] = weakref.WeakSet()
_importing_pid = os.getpid()


def is_forked_child() -> bool:
    """Says whether this process was forked from one that had imported ptekit."""
    return os.getpid() != _importing_pid


def _reset_locks_after_fork() -> None:
    for lock in list(_locks):
        lock.reset_after_fork()


# Windows cannot fork.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks_after_fork)
