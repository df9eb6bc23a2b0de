"""What the user asks of quantization."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from torch.fx import Node

from ptekit.exir_ext.encodings.packed import BITS
from ptekit.exir_ext.errors import UsageError, unknown_name
from ptekit.exir_ext.options import boolean, items, module_name, option, parse_fields
from ptekit.exir_ext.partition.lists import listed_module

SCHEMES = ("int8", "int4", "fp16")
_LARGEST_GROUP = 4096


def _group_size(value: Any) -> int | None:
    if value is None:
        return None
    text = str(value).strip()
    if not (text.isdecimal() and 0 < int(text) <= _LARGEST_GROUP and int(text) % 4 == 0):
        raise ValueError(f"expected a multiple of 4, up to {_LARGEST_GROUP}")
    return int(text)


def _module_encodings(value: Any) -> tuple[str, ...]:
    pairs = (
        value.items()
        if isinstance(value, Mapping)
        else (str(item).rpartition(":")[::2] for item in items(value))
    )
    found = [(module_name(module).strip(), str(encoding).strip()) for module, encoding in pairs]
    if not all(module and encoding in BITS for module, encoding in found):
        raise ValueError(f"expected MODULE:ENCODING, with an encoding of {', '.join(BITS)}")
    return tuple(f"{module}:{encoding}" for module, encoding in found)


def _activations(value: Any) -> str:
    if (text := str(value).strip()) not in ("float32", "int8"):
        raise ValueError("expected float32 or int8")
    return text


@dataclass(frozen=True)
class Recipe:
    scheme: str
    group_size: int | None = option(
        None, _group_size, "how many neighbouring int4 weights share a scale; usually 32"
    )
    module_encodings: tuple[str, ...] = option(
        (), _module_encodings, "other encodings for some modules, as in head:int8,stem:float32"
    )
    activations: str = option(
        "float32", _activations, "int8 rounds the inputs of convolutions, by calibration"
    )
    error_feedback: bool = option(
        True, boolean, "with calibration, let later weights make up for the rounding of earlier ones"
    )

    @classmethod
    def take_from(cls, scheme: Any, options: Any) -> tuple[Self | None, Any]:
        """The recipe, and the options that are left for the backends."""
        names = {declared.name for declared in fields(cls) if declared.metadata}
        own = (
            {name: options[name] for name in options if name in names} if isinstance(options, Mapping) else {}
        )
        if scheme is None:
            if own:
                raise UsageError(f"the option {next(iter(own))} is for quantizing: choose a scheme too")
            return None, options
        if not isinstance(scheme, str) or scheme not in SCHEMES:
            raise unknown_name("quantization scheme", scheme, SCHEMES)
        rest = {name: value for name, value in options.items() if name not in own} if own else options
        return cls(scheme, **parse_fields(cls, own)), rest

    @property
    def modules(self) -> dict[str, str]:
        return dict(entry.rsplit(":", 1) for entry in self.module_encodings)

    def listed_for(self, call: Node) -> str | None:
        """Of several entries that cover its module, the longest counts."""
        listed = listed_module(call, sorted(self.modules, key=len, reverse=True))
        return self.modules[listed] if listed else None
