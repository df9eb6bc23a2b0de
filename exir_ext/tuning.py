"""A table of the forms that were fastest on a device, and the problems that it is keyed by."""

import hashlib
import json
import os
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ptekit.exir_ext.channels import Channel

FORMAT = "ptekit-tuning-1"
# The form that an export has without a table.
BY_RULE = "rule"
# Stands for the form that each method is named after, so that one export can hold them all.
BY_METHOD = "by method"
_MOST_BYTES = 1 << 24


@dataclass(frozen=True)
class Problem:
    """A call that a backend can make in several equal ways."""

    key: str
    # BY_RULE comes first.
    forms: Sequence[str]
    operations: int
    # Gives a module that makes just this call, on weights of its own, and its inputs.
    example: Callable[[], tuple[Any, tuple[Any, ...]]]
    # To export that module with, beside the model's own.
    options: Mapping[str, Any] = field(default_factory=dict)
    quantize: str | None = None
    # Over eager's largest output.
    tolerance: float = 1e-4
    # If so, its forms are the methods of one program, whose inputs and outputs stay on the device.
    is_one_program: bool = False


record_problem: Channel[[Problem]] = Channel()


@dataclass(frozen=True)
class Table:
    """Only the choices, so that equal ones give equal bytes, whatever their file and their times."""

    backend: str
    # Pairs of a problem's key and its form.
    choices: tuple[tuple[str, str], ...]

    @classmethod
    def parse(cls, value: Any, backend: str, forms: Container[str]) -> Self:
        """From a path, from what `str` gives, or from the parsed JSON. Raises a ValueError."""
        # A user's table has no methods to go by.
        own_forms = (BY_RULE, BY_METHOD) if isinstance(value, Table) else (BY_RULE,)
        value = str(value) if isinstance(value, Table) else value
        if isinstance(value, str | os.PathLike):
            value = _read(value)
        if not isinstance(value, Mapping) or value.get("format") != FORMAT:
            raise ValueError(f"it is no table from `ptekit tune`, whose format is {FORMAT}")
        if value.get("backend") != backend:
            raise ValueError(f"it is for the backend {value.get('backend')!r}")
        if not isinstance(problems := value.get("problems"), Mapping):
            raise ValueError("it is damaged: it has no problems")
        choices = []
        for key, entry in problems.items():
            form = entry.get("form") if isinstance(entry, Mapping) else None
            if not isinstance(form, str) or not (form in own_forms or form in forms):
                raise ValueError(f"it is damaged: {form!r} is no form, for {key}")
            choices.append((str(key), form))
        return cls(backend, tuple(sorted(choices)))

    @property
    def digest(self) -> str:
        return hashlib.sha256(str(self).encode()).hexdigest()

    def for_method(self, name: str) -> Self:
        return replace(
            self, choices=tuple((key, name if form == BY_METHOD else form) for key, form in self.choices)
        )

    def __str__(self) -> str:
        problems = {key: {"form": form} for key, form in self.choices}
        return json.dumps(
            {"format": FORMAT, "backend": self.backend, "problems": problems}, separators=(",", ":")
        )


def _read(value: str | os.PathLike[str]) -> Any:
    if not (is_text := str(value).startswith('{"')) and not Path(value).is_file():
        raise ValueError("there is no such file")
    try:
        if not is_text and Path(value).stat().st_size > _MOST_BYTES:
            raise ValueError("it is too large")
        return json.loads(str(value) if is_text else Path(value).read_bytes())
    except (OSError, RecursionError, ValueError) as error:
        raise ValueError(f"it is damaged, or no table from `ptekit tune`: {error}") from error
