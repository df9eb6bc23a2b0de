"""A backend's options: one dataclass, read from Python values, the command line or compile specs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeVar

from executorch.exir.backend.compile_spec_schema import CompileSpec

from ptekit.exir_ext.errors import UsageError, unknown_name
from ptekit.exir_ext.graph.operators import operator_name

T = TypeVar("T")


def option(default: T, parse: Callable[[Any], T], description: str, *, kw_only: bool = False) -> T:
    """Declares an option. `parse` takes a Python value or typed text, and raises ValueError on a bad one."""
    return field(default=default, kw_only=kw_only, metadata={"parse": parse, "description": description})


def boolean(value: Any) -> bool:
    text = str(value).strip().lower()
    if text in ("true", "1", "yes", "on"):
        return True
    if text in ("false", "0", "no", "off"):
        return False
    raise ValueError("expected true or false")


def items(value: Any) -> list[Any]:
    """A collection's items, or those of text such as `a, b` and `[a, b]`."""
    if isinstance(value, str):
        return [item.strip(" '\"") for item in value.strip(" []()").split(",") if item.strip()]
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def _operators(value: Any) -> tuple[str, ...]:
    return () if value is None else tuple(sorted(map(operator_name, items(value))))


def module_name(module: Any) -> str:
    if isinstance(module, type):
        return f"{module.__module__}.{module.__qualname__}"
    if not isinstance(module, str):
        raise ValueError("expected module paths, classes or class names")
    return module


def module_names(value: Any) -> tuple[str, ...]:
    return () if value is None else tuple(sorted(map(module_name, items(value))))


def parse_fields(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Values for the options of a dataclass."""
    parsers = {declared.name: declared.metadata["parse"] for declared in fields(kind) if declared.metadata}
    parsed = {}
    for name, value in values.items():
        if name not in parsers:
            raise unknown_name("option", name, parsers)
        try:
            parsed[name] = parsers[name](value)
        except (TypeError, ValueError) as error:
            raise UsageError(f"bad value {value!r} for option {name}: {error}") from error
    return parsed


def _unless_none(parse: Callable[[Any], T]) -> Callable[[Any], T | None]:
    return lambda value: None if value is None else parse(value)


def as_text(value: Any) -> str:
    """A value as one would type it."""
    if isinstance(value, tuple):
        return ",".join(map(as_text, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class Options:
    """The options of every backend. None bears on what is inside a delegate, so no compile spec has them."""

    operator_blocklist: tuple[str, ...] = option((), _operators, "operators to keep on the CPU")
    operator_allowlist: tuple[str, ...] | None = option(
        None, _unless_none(_operators), "if given, the only operators to delegate"
    )
    nn_module_blocklist: tuple[str, ...] = option(
        (), module_names, "modules to keep on the CPU, by path or class"
    )
    nn_module_allowlist: tuple[str, ...] | None = option(
        None, _unless_none(module_names), "if given, the only modules to delegate"
    )
    keep_small_partitions: bool = option(
        False, boolean, "delegate even what is too small to pay for its transfers", kw_only=True
    )
    check_inputs: bool = option(
        True, boolean, "make the file refuse sizes, indices and positions that are invalid", kw_only=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any] | None) -> Self:
        if not isinstance(values, Mapping | None):
            raise UsageError(f"options must be a dict, not {type(values).__name__}")
        return cls(**parse_fields(cls, values or {}))

    @classmethod
    def from_compile_specs(cls, specs: Iterable[CompileSpec]) -> Self:
        def decode(value: bytes) -> bool | str:
            return bool(value[0]) if value in (b"\0", b"\1") else value.decode(errors="replace")

        values: dict[str, bool | str] = {}
        for spec in specs:
            value = decode(bytes(spec.value))
            earlier = values.setdefault(spec.key, value)
            if cls.parse({spec.key: earlier}) != cls.parse({spec.key: value}):
                raise UsageError(f"the {spec.key} specs disagree: {earlier!r} and {value!r}")
        return cls.parse(values)

    @property
    def named_modules(self) -> tuple[str, ...]:
        """Any that the model lacks is warned of."""
        return (*self.nn_module_blocklist, *(self.nn_module_allowlist or ()))

    @property
    def needs_calibration(self) -> bool:
        """If so, the backend's `calibrate` is called for a method that has no samples too."""
        return False

    def for_method(self, name: str) -> Self:
        """The options for one method of a program."""
        return self

    def to_compile_specs(self) -> list[CompileSpec]:
        """The options that differ from their defaults: a flag as one byte, anything else as text."""
        shared = {declared.name for declared in fields(Options)}
        return [
            CompileSpec(declared.name, bytes([value]) if isinstance(value, bool) else as_text(value).encode())
            for declared in fields(self)
            if declared.name not in shared and (value := getattr(self, declared.name)) != declared.default
        ]


def parse_for_each(kinds: Sequence[type[Options]], values: Mapping[str, Any] | None) -> list[Options]:
    """Gives each backend the options that it has. One that none of them has is an error."""
    if len(kinds) == 1 or not isinstance(values, Mapping):
        return [kind.parse(values) for kind in kinds]
    known = [{declared.name: declared.metadata["parse"] for declared in fields(kind)} for kind in kinds]
    for name in values:
        if not any(name in names for names in known):
            raise unknown_name("option", name, set().union(*known))
    shares = [{name: values[name] for name in values if name in names} for names in known]
    if len(takers := [each for each in zip(shares, known, strict=True) if "targets" in each[0]]) > 1:
        _share_out(items(values["targets"]), takers)
    return [kind.parse(share) for kind, share in zip(kinds, shares, strict=True)]


def _share_out(targets: list[Any], takers: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    """Each backend keeps the targets that it knows. `takers` have its values, and its parsers."""
    for share, _ in takers:
        del share["targets"]
    for target in targets:
        objections = []
        for share, parsers in takers:
            try:
                parsers["targets"](target)
                share.setdefault("targets", []).append(target)
            except ValueError as error:
                objections.append(str(error))
        if len(objections) == len(takers):
            raise UsageError(f"bad value {target!r} for option targets: {'; or '.join(objections)}")
