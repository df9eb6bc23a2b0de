"""Reads ExecuTorch's `functions.yaml` format."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchgen.model import BackendMetadata, DispatchKey, Location, NativeFunction

from ptekit.exir_ext.errors import first_line, unknown_name
from ptekit.exir_ext.kernels.index import ETKernelIndex, ETParsedYaml, Kernels
from ptekit.exir_ext.kernels.keys import DEFAULT_KEY, ETKernelKey, dim_order, dtype_names
from ptekit.exir_ext.kernels.signature import qualified_name, runtime_key
from ptekit.exir_ext.kernels.yaml_file import Value, read_yaml

MAX_KEYS_PER_FILE = 65_536
# torchgen takes minutes to reject a broken schema that is far longer than this.
MAX_SCHEMA_LENGTH = 4096

_FIELDS = ("op", "func", "kernels", "type_alias", "dim_order_alias", "dispatch")
# These fields belong to PyTorch's own format, and say nothing about kernels.
_IGNORED_FIELDS = (
    *("variants", "tags", "cpp_no_default_args", "device_check", "device_guard", "python_module", "autogen"),
    *("structured", "structured_inherits", "structured_delegate", "precomputed", "manual_cpp_binding"),
)
# Names are checked strictly, since they go into generated C++ as they are.
_IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]*"
_OPERATOR = re.compile(rf"({_IDENTIFIER}::)?{_IDENTIFIER}(\.{_IDENTIFIER})?")
_KERNEL = re.compile(rf"{_IDENTIFIER}(::{_IDENTIFIER})*")
_CPP_KEYWORDS = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
    class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum explicit export extern false float for friend
    goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private
    protected public register reinterpret_cast requires return short signed sizeof static static_assert
    static_cast struct switch template this thread_local throw true try typedef typeid typename union
    unsigned using virtual void volatile wchar_t while xor xor_eq""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Entry:
    """One operator of a YAML file, with its kernels and the YAML value that declares it."""

    function: NativeFunction
    kernels: Kernels
    source: Value


def read_functions_yaml(path: str | os.PathLike[str]) -> ETParsedYaml:
    """Returns the operators and the kernels of a YAML file.

    Keys are as the file writes them, and namespaces are ignored. `KernelLibrary` has the runtime's keys, and
    keeps namespaces apart.
    """
    entries: dict[object, Entry] = {}
    for entry in read_entries(Path(path)):
        earlier = entries.setdefault(entry.function.func.name, entry)
        if earlier is not entry:
            raise entry.source.error(
                f"{qualified_name(entry.function)} and {qualified_name(earlier.function)} cannot share an "
                "ETKernelIndex, which ignores namespaces: use KernelLibrary"
            )
    index = {entry.function.func.name: entry.kernels for entry in entries.values() if entry.kernels}
    return ETParsedYaml([entry.function for entry in entries.values()], ETKernelIndex(index))


def read_entries(path: Path) -> list[Entry]:
    root = read_yaml(path)
    entries: dict[str, Entry] = {}
    key_count = 0
    for value in root.items("the file") if root else []:
        entry = _entry(value, keys_left=MAX_KEYS_PER_FILE - key_count)
        key_count += len(entry.kernels)
        name = qualified_name(entry.function)
        earlier = entries.setdefault(name, entry)
        if earlier is not entry:
            raise value.error(f"{name} has an entry already, on line {earlier.source.line}")
    return list(entries.values())


def _entry(value: Value, keys_left: int) -> Entry:
    fields = _known_fields(value, "an entry", _FIELDS, _IGNORED_FIELDS)
    if ("op" in fields) == ("func" in fields):
        raise value.error("an entry needs either `op`, an ATen operator's name, or `func`, a schema")
    function = _function(fields.get("op") or fields["func"], is_schema="func" in fields)
    types = _aliases(fields.get("type_alias"), dtype_names)
    orders = _aliases(fields.get("dim_order_alias"), dim_order)

    kernels: Kernels = {}
    seen_keys: set[str] = set()
    for item in fields["kernels"].items("kernels") if "kernels" in fields else []:
        parts = _known_fields(item, "a kernel", ("kernel_name", "arg_meta"))
        if "kernel_name" not in parts:
            raise item.error("a kernel needs a kernel_name")
        kernel = _kernel(parts["kernel_name"])
        meta = parts.get("arg_meta")
        args = {name: pair.plain() for name, pair in meta.fields("arg_meta").items()} if meta else {}
        with (meta or item).blamed():
            keys = ETKernelKey.gen_from_yaml(args, types, orders) if args else [DEFAULT_KEY]
            new_keys = [runtime_key(function, key).to_native_string() for key in keys]
        if repeated := sorted(seen_keys.intersection(new_keys)):
            raise item.error(f"{qualified_name(function)} has a kernel for the key {repeated[0]} already")
        seen_keys.update(new_keys)
        kernels |= dict.fromkeys(keys, kernel)
        if len(kernels) > keys_left:
            raise item.error(f"the file has more than the limit of {MAX_KEYS_PER_FILE} keys")
    if not kernels and "dispatch" in fields:
        kernels = _kernels_from_dispatch(fields["dispatch"])
    return Entry(function, kernels, value)


def _known_fields(
    value: Value, what: str, known: tuple[str, ...], ignored: tuple[str, ...] = ()
) -> dict[str, Value]:
    fields = value.fields(what)
    for name, field in fields.items():
        if name not in known and name not in ignored:
            raise field.error(unknown_name("field", name, known))
    return fields


def _function(value: Value, *, is_schema: bool) -> NativeFunction:
    """Parses an entry's operator, which is either a schema or the name of an ATen operator."""
    text = " ".join(value.text("an operator").split())
    if len(text) > MAX_SCHEMA_LENGTH:
        raise value.error(f"the schema is longer than the limit of {MAX_SCHEMA_LENGTH} characters")
    name = text.partition("(")[0] if is_schema else text
    if not _OPERATOR.fullmatch(name):
        raise value.error(f"{name!r} is not an operator's name, such as add.out or mine::scale.out")
    if not is_schema:
        # These are imported here, so that `ptekit kernels` need not wait for PyTorch.
        from torch._ops import OpOverloadPacket

        from ptekit.exir_ext.graph.operators import find_operator
        from ptekit.exir_ext.torch_internals import schema_of

        op = find_operator(name if "::" in name else f"aten::{name}")
        op = getattr(op, "default", None) if isinstance(op, OpOverloadPacket) else op
        if op is None or op.namespace != "aten":
            raise value.error(f"ATen has no operator {name}: declare one of your own with `func`")
        text = str(schema_of(op))
    # torchgen applies PyTorch's own rules to a schema. It requires this tag on any operator that looks
    # random. Without `dispatch` it assumes a composite kernel, which some operators may not have.
    tags = ["nondeterministic_seeded"] if re.search("rand|dropout|Generator", text) else []
    try:
        entry = {"func": text, "dispatch": {}, "tags": tags}
        return NativeFunction.from_yaml(entry, Location(str(value.path), value.line), set(tags))[0]
    except Exception as error:
        raise value.error(
            f"cannot read the schema {text!r}: {first_line(error).removeprefix('AssertionError: ')}"
        ) from None


def _aliases(value: Value | None, parse: Callable[[Any], Any]) -> dict[str, Any]:
    aliases = {}
    for name, definition in value.fields("the aliases").items() if value else ():
        plain = definition.plain()
        with definition.blamed():
            aliases[name] = parse(plain)
    return aliases


def _kernel(value: Value) -> BackendMetadata:
    """Parses a kernel's name. `mine::scale_out` stands for the C++ function `mine::native::scale_out`."""
    name = value.text("a kernel's name")
    if not _KERNEL.fullmatch(name):
        raise value.error(f"{name!r} is not a C++ function's name")
    if reserved := [part for part in name.split("::") if part in _CPP_KEYWORDS]:
        raise value.error(f"{name!r} is not a C++ function's name: {reserved[0]} is a keyword")
    namespace, _, function = name.rpartition("::")
    return BackendMetadata(function, structured=False, cpp_namespace=f"{namespace or 'at'}::native")


def _kernels_from_dispatch(value: Value) -> Kernels:
    """Parses PyTorch's `dispatch` field, which has a kernel for each dispatch key.

    The CPU's kernel, or else a composite one, becomes the default kernel.
    """
    by_key = {}
    for keys, name in value.fields("dispatch").items():
        for key in map(str.strip, keys.split(",")):
            if key not in DispatchKey.__members__:
                raise name.error(f"{key!r} is not a dispatch key, such as CPU")
            by_key[key] = _kernel(name)
    usable = [key for key in sorted(by_key) if key == "CPU" or key.startswith("Composite")]
    return {DEFAULT_KEY: by_key[usable[0]]} if usable else {}
