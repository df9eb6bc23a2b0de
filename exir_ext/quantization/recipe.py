"""The user's request for quantization, and the parsers of its options."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from torch.fx import Node

from ptekit.exir_ext.encodings.packed import BITS
from ptekit.exir_ext.errors import UsageError, unknown_name
from ptekit.exir_ext.options import boolean, items, module_name, option, parse_fields
from ptekit.exir_ext.partition.lists import listed_module
from ptekit.exir_ext.quantization.plan import PrecisionPlan

SCHEMES = ("int8", "int4", "fp16", "auto")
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
    if text not in ("float32", "int8", "auto"):
        raise ValueError("expected float32, int8 or auto")
    return text


def _max_loss(value: Any) -> float:
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool) and 0 < float(value) < math.inf:
            return float(value)
    raise ValueError("expected a number above 0, such as 0.005")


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
    max_loss: float = option(0.005, _max_loss, "with auto, the most loss on held-out data; usually 0.005")
    # What `auto` has chosen.
    plan: PrecisionPlan | None = None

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
        settings = parse_fields(cls, recipe_options)
        if scheme == "auto":
            settings.setdefault("activations", "auto")
        elif "max_loss" in settings or settings.get("activations") == "auto":
            given = "max_loss" if "max_loss" in settings else "activations=auto"
            raise UsageError(f"{given} is for quantize=auto, and {scheme} has nothing to choose")
        return cls(scheme, **settings), options

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self | None:
        """Reads back what `as_json` wrote."""
        recipe, _ = cls.take_from(data.get("scheme"), data)
        if recipe and recipe.scheme == "auto":
            return replace(recipe, plan=PrecisionPlan.from_json(data["plan"]))
        return recipe

    def as_json(self) -> dict[str, Any]:
        unused = () if self.scheme == "auto" else ("max_loss", "plan")
        return {name: value for name, value in asdict(self).items() if name not in unused}

    @property
    def modules(self) -> dict[str, str]:
        return dict(entry.rsplit(":", 1) for entry in self.module_encodings)

    def listed_for(self, call: Node) -> str | None:
        """Returns the encoding that `module_encodings` gives a call. The longest matching entry counts."""
        listed = listed_module(call, sorted(self.modules, key=len, reverse=True))
        return self.modules[listed] if listed else None
