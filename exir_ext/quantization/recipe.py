"""The user's request for quantization, and the parsers of its options."""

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
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        parts = [str(item).rpartition(":") for item in items(value)]
        pairs = [(module, encoding) for module, _, encoding in parts]
    entries = [(module_name(module).strip(), str(encoding).strip()) for module, encoding in pairs]
    if not all(module and encoding in BITS for module, encoding in entries):
        raise ValueError(f"expected MODULE:ENCODING, with an encoding of {', '.join(BITS)}")
    return tuple(f"{module}:{encoding}" for module, encoding in entries)


def _activations(value: Any) -> str:
    text = str(value).strip()
    if text not in ("float32", "int8"):
        raise ValueError("expected float32 or int8")
    return text


@dataclass(frozen=True)
class Recipe:
    """A quantization scheme with its options."""

    scheme: str
    group_size: int | None = option(
        None, _group_size, "how many neighbouring int4 weights share a scale; usually 32"
    )
    module_encodings: tuple[str, ...] = option(
        (), _module_encodings, "other encodings for some modules, as in head:int8,stem:float32"
    )
    activations: str = option(
        "float32", _activations, "int8 keeps tensors in int8 between layers, by calibration"
    )
    error_feedback: bool = option(
        True, boolean, "with calibration, let later weights make up for the rounding of earlier ones"
    )

    @classmethod
    def take_from(cls, scheme: Any, options: Any) -> tuple[Self | None, Any]:
        """Returns the recipe, if a scheme was chosen, and the options that are left for the backends."""
        names = {declared.name for declared in fields(cls) if declared.metadata}
        recipe_options = {}
        if isinstance(options, Mapping):
            recipe_options = {name: value for name, value in options.items() if name in names}
        if scheme is None:
            if recipe_options:
                raise UsageError(
                    f"the option {next(iter(recipe_options))} is for quantizing: choose a scheme too"
                )
            return None, options
        if not isinstance(scheme, str) or scheme not in SCHEMES:
            raise unknown_name("quantization scheme", scheme, SCHEMES)
        if recipe_options:
            options = {name: value for name, value in options.items() if name not in recipe_options}
        return cls(scheme, **parse_fields(cls, recipe_options)), options

    @property
    def modules(self) -> dict[str, str]:
        return dict(entry.rsplit(":", 1) for entry in self.module_encodings)

    def listed_for(self, call: Node) -> str | None:
        """Returns the encoding that `module_encodings` gives a call. The longest matching entry counts."""
        listed = listed_module(call, sorted(self.modules, key=len, reverse=True))
        return self.modules[listed] if listed else None
