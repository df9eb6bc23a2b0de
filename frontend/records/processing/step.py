"""What all steps have in common."""

import pkgutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import import_module
from typing import Any, ClassVar

_KINDS: dict[str, type["Step"]] = {}


@dataclass(frozen=True)
class Step:
    """One thing that an app does before or after it calls a method.

    A subclass is a frozen dataclass of JSON data, declared as `class Softmax(Step, name="softmax")`. The
    schema takes its fields' types, and its docstring, which should say enough to implement the step.
    """

    step: ClassVar[str]

    def __init_subclass__(cls, *, name: str) -> None:
        if name in _KINDS:
            raise TypeError(f"{_KINDS[name].__qualname__} already has the name {name!r}")
        cls.step = name
        _KINDS[name] = cls

    def as_json(self) -> dict[str, Any]:
        return {"step": self.step, **asdict(self)}


@dataclass(frozen=True)
class Processing:
    """The steps around a task's methods, each list in the order in which an app takes them.

    A step works on the result of the one before it, unless it names an input or an output. Those names are
    the parameters of a method's `forward`, and its `output_names`. The steps for a photo are not listed
    here: they come first, from the task's `preprocessing`.
    """

    before: Sequence[Step] = ()
    after: Sequence[Step] = ()


def step_kinds() -> dict[str, type[Step]]:
    """Returns each kind of step in this package, by its name."""
    package = import_module(__package__)
    for module in pkgutil.iter_modules(package.__path__, f"{__package__}."):
        import_module(module.name)
    return dict(sorted(_KINDS.items()))
