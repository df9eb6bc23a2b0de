"""A backend's options: one dataclass, which is read from Python values, the command line or compile specs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeVar

from executorch.exir.backend.compile_spec_schema import CompileSpec

from ptekit.exir_ext.errors import UsageError, unknown_name
from ptekit.exir_ext.graph.operators import operator_name

T = TypeVar("T")


def option(default: T, parse: Callable[[Any], T], description: str, *, kw_only: bool = False) -> T:
    """Declares an option as a field of an `Options` dataclass.

    `parse` takes a Python value or text from the command line, and raises a ValueError if it is invalid.
    `description` is what `ptekit backends` prints.
    """
    return field(default=default, kw_only=kw_only, metadata={"parse": parse, "description": description})


def boolean(value: Any) -> bool:
    """Parses an option that is true or false. It also accepts 1 and 0, yes and no, and on and off."""
    text = str(value).strip().lower()
    if text in ("true", "1", "yes", "on"):
        return True
    if text in ("false", "0", "no", "off"):
        return False
    raise ValueError("expected true or false")


def items(value: Any) -> list[Any]:
    """Returns the items of a collection or of text such as `a, b` and `[a, b]`, or else the one value."""
    if isinstance(value, str):
        return [item.strip(" '\"") for item in value.strip(" []()").split(",") if item.strip()]
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def _operators(value: Any) -> tuple[str, ...]:
    return () if value is None else tuple(sorted(map(operator_name, items(value))))


def module_name(module: Any) -> str:
    """Returns a module's path or class name as it is, and a class as its qualified name."""
    if isinstance(module, type):
        return f"{module.__module__}.{module.__qualname__}"
    if not isinstance(module, str):
        raise ValueError("expected module paths, classes or class names")
    return module


def module_names(value: Any) -> tuple[str, ...]:
    return () if value is None else tuple(sorted(map(module_name, items(value))))


def _parsers_of(kind: Any) -> dict[str, Callable[[Any], Any]]:
    """Returns the parser of each option that a dataclass declares, by the option's name."""
    return {declared.name: declared.metadata["parse"] for declared in fields(kind) if declared.metadata}


def parse_fields(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Parses values for the fields that the dataclass `kind` declares with `option`."""
    parsers = _parsers_of(kind)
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
    """Returns a value as it would be typed on the command line."""
    if isinstance(value, tuple):
        return ",".join(map(as_text, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class Options:
    """The options that every backend has. A backend adds its own in a frozen subclass, with `option`.

    The options declared here do not affect what is inside a delegate, so they are never written as compile
    specs.
    """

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
        """Returns the options that a dict describes. An unknown name or a bad value is a UsageError."""
        if not isinstance(values, Mapping | None):
            raise UsageError(f"options must be a dict, not {type(values).__name__}")
        return cls(**parse_fields(cls, values or {}))

    @classmethod
    def from_compile_specs(cls, specs: Iterable[CompileSpec]) -> Self:
        """Reads back what `to_compile_specs` wrote. Specs with the same key must agree."""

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
        """Returns the modules that the options name. An export warns of any that the model lacks."""
        return (*self.nn_module_blocklist, *(self.nn_module_allowlist or ()))

    @property
    def needs_calibration(self) -> bool:
        """Says whether the backend's `calibrate` is called even for a method that has no samples."""
        return False

    def for_method(self, name: str) -> Self:
        """Returns the options for one method of a program. By default, all methods have the same."""
        return self

    def to_compile_specs(self) -> list[CompileSpec]:
        """Returns a spec for each of the backend's own options that differs from its default.

        A bool is written as one byte, and any other value as text.
        """
        shared = {declared.name for declared in fields(Options)}
        specs = []
        for declared in fields(self):
            value = getattr(self, declared.name)
            if declared.name not in shared and value != declared.default:
                encoded = bytes([value]) if isinstance(value, bool) else as_text(value).encode()
                specs.append(CompileSpec(declared.name, encoded))
        return specs


def parse_for_each(kinds: Sequence[type[Options]], values: Mapping[str, Any] | None) -> list[Options]:
    """Parses one dict of options for several backends, each of which gets the options that it declares.

    An option that no backend declares is an error.
    """
    if len(kinds) == 1 or not isinstance(values, Mapping):
        return [kind.parse(values) for kind in kinds]
    parsers = [_parsers_of(kind) for kind in kinds]
    known = {name for declared in parsers for name in declared}
    for name in values:
        if name not in known:
            raise unknown_name("option", name, known)
    shares = [{name: values[name] for name in values if name in declared} for declared in parsers]
    with_targets = [
        (share, declared["targets"])
        for share, declared in zip(shares, parsers, strict=True)
        if "targets" in share
    ]
    if len(with_targets) > 1:
        _distribute_targets(items(values["targets"]), with_targets)
    return [kind.parse(share) for kind, share in zip(kinds, shares, strict=True)]


def _distribute_targets(
    targets: list[Any], backends: list[tuple[dict[str, Any], Callable[[Any], Any]]]
) -> None:
    """Leaves each backend only the targets that it knows. A target that none knows is an error.

    `backends` pairs each backend's option values, which are changed in place, with its parser of targets.
    """
    for values, _ in backends:
        del values["targets"]
    for target in targets:
        errors = []
        for values, parse_targets in backends:
            try:
                parse_targets(target)
                values.setdefault("targets", []).append(target)
            except ValueError as error:
                errors.append(str(error))
        if len(errors) == len(backends):
            raise UsageError(f"bad value {target!r} for option targets: {'; or '.join(errors)}")
