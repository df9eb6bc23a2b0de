"""Tuning tables, which hold the fastest variant of each call on a device, and the problems that key them."""

import hashlib
import json
import os
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ptekit.exir_ext.channels import Channel

FORMAT = "ptekit-tuning-1"
# The variant that an export uses without a table.
BY_RULE = "rule"
# Stands for the variant after which each method is named, so that one export can hold all variants.
BY_METHOD = "by method"
_MAX_TABLE_BYTES = 1 << 24


@dataclass(frozen=True)
class Problem:
    """A call that a backend can compute in several equivalent ways, which are its variants."""

    # Identifies the problem in a table.
    key: str
    # The names of the variants. BY_RULE comes first.
    variants: Sequence[str]
    # The amount of work in the call. The problems with the most work are tuned first.
    operations: int
    # Returns a module that makes only this call, on weights of its own, and the module's inputs.
    example: Callable[[], tuple[Any, tuple[Any, ...]]]
    # The options with which that module is exported, in addition to the model's own.
    options: Mapping[str, Any] = field(default_factory=dict)
    # The `quantize` setting with which that module is exported.
    quantize: str | None = None
    # The error that a variant may have, relative to the largest output value in eager mode.
    tolerance: float = 1e-4
    # Whether the variants are exported as the methods of one program, whose inputs and outputs stay on the
    # device.
    is_one_program: bool = False


# Carries each problem that a backend meets during an export.
record_problem: Channel[[Problem]] = Channel()


@dataclass(frozen=True)
class Table:
    """The variant that was chosen for each problem.

    It holds neither the table's path nor its timings, so that equal choices give an export the same bytes.
    """

    backend: str
    # Pairs of a problem's key and the name of its variant, sorted by key.
    choices: tuple[tuple[str, str], ...]

    @classmethod
    def parse(cls, value: Any, backend: str, variants: Container[str]) -> Self:
        """Reads a table from a path, from JSON text, from parsed JSON or from another Table.

        `variants` are the names that the backend knows. Raises a ValueError if the table cannot be used.
        """
        special_variants = [BY_RULE]
        if isinstance(value, Table):
            # Only the tuner's own exports have methods that are named after variants.
            special_variants.append(BY_METHOD)
            value = str(value)
        if isinstance(value, str | os.PathLike):
            value = _read_json(value)
        if not isinstance(value, Mapping) or value.get("format") != FORMAT:
            raise ValueError(f"it is no table from `ptekit tune`, whose format is {FORMAT}")
        if value.get("backend") != backend:
            raise ValueError(f"it is for the backend {value.get('backend')!r}")
        if not isinstance(problems := value.get("problems"), Mapping):
            raise ValueError("it is damaged: it has no problems")
        choices = []
        for key, entry in problems.items():
            variant = entry.get("form") if isinstance(entry, Mapping) else None
            if not isinstance(variant, str) or not (variant in special_variants or variant in variants):
                raise ValueError(f"it is damaged: {variant!r} is not a variant, for {key}")
            choices.append((str(key), variant))
        return cls(backend, tuple(sorted(choices)))

    @property
    def digest(self) -> str:
        return hashlib.sha256(str(self).encode()).hexdigest()

    def for_method(self, name: str) -> Self:
        """Returns the table with the method's name in the place of each BY_METHOD."""
        choices = tuple((key, name if variant == BY_METHOD else variant) for key, variant in self.choices)
        return replace(self, choices=choices)

    def __str__(self) -> str:
        problems = {key: {"form": variant} for key, variant in self.choices}
        return json.dumps(
            {"format": FORMAT, "backend": self.backend, "problems": problems}, separators=(",", ":")
        )


def _read_json(value: str | os.PathLike[str]) -> Any:
    """Parses JSON that is given as text or as a file's path."""
    is_text = str(value).startswith('{"')
    if not is_text and not Path(value).is_file():
        raise ValueError("there is no such file")
    try:
        if is_text:
            return json.loads(str(value))
        if Path(value).stat().st_size > _MAX_TABLE_BYTES:
            raise ValueError("it is too large")
        return json.loads(Path(value).read_bytes())
    except (OSError, RecursionError, ValueError) as error:
        raise ValueError(f"it is damaged, or no table from `ptekit tune`: {error}") from error
