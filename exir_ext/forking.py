"""What a forked child needs: a lock that it can still take, and to know that it is one."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ContextDecorator


class ProcessLock(ContextDecorator):
    """A re-entrant lock for the threads of one process. It may decorate a function.

    Only the forking thread lives on in a child, so a lock that another thread held would never be released
    there. The child gets a free one instead, and then calls `after_fork`, which must be a bound method. The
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

    def renew(self) -> None:
        """Runs in the child of a fork."""
        self.was_abandoned = not self._lock.acquire(blocking=False)
        if self.was_abandoned:
            self._lock = threading.RLock()
        else:
            self._lock.release()
        if self._after_fork and (after_fork := self._after_fork()):
            after_fork()


_locks: weakref.WeakSet[ProcessLock] = weakref.WeakSet()
_first_process = os.getpid()


def is_forked_child() -> bool:
    """Whether this process was forked from one that had imported ptekit."""
    return os.getpid() != _first_process


def _renew_all() -> None:
    for lock in list(_locks):
        lock.renew()


# Windows cannot fork.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
