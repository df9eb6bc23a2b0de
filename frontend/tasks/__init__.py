"""Tasks, which turn a transformers model into the methods and files that one job needs, and run them.

Each module directly in this package is one task. It is named after the task, with underscores for hyphens,
and defines `TASK`, a `Task` record. Nothing else need mention it. What tasks share is in the subpackages.
"""

from __future__ import annotations

import pkgutil
from importlib import import_module
from typing import TYPE_CHECKING

from ptekit.exir_ext.errors import unknown_name

if TYPE_CHECKING:
    from ptekit.frontend.tasks.base.task import Task

# The runners whose methods a task may give in place of ptekit's own.
EXECUTORCH = "executorch"
REACT_NATIVE = "react-native"
RUNNERS = (EXECUTORCH, REACT_NATIVE)


def task_names() -> list[str]:
    """Lists the tasks by the names that Hugging Face gives them, without importing any."""
    modules = pkgutil.iter_modules(__path__)
    return sorted(module.name.replace("_", "-") for module in modules if not module.ispkg)


def load_task(name: str) -> Task:
    if name not in task_names():
        raise unknown_name("task", name, task_names())
    return import_module(f"{__name__}.{name.replace('-', '_')}").TASK
