"""Decodes a program's flatbuffer into ExecuTorch's dataclasses, as its schema file lays them out."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from executorch.exir import schema

from ptekit.exir_ext.pte.flatbuffer import Damaged, Table

# Maps each scalar type of the schema to its code in the `struct` module.
_STRUCT_CODES = {
    "bool": "?",
    "byte": "b",
    "ubyte": "B",
    "int": "i",
    "uint": "I",
    "uint32": "I",
    "double": "d",
}
_STRUCT_CODES |= {"long": "q", "int64": "q", "uint64": "Q"}


def decode(table: Table, kind: str) -> Any:
    """Returns a table as an instance of the schema's dataclass that is named `kind`."""
    values = {}
    slot = 0
    for name, field_kind in _fields(kind):
        if field_kind in _declarations("union"):
            # A union takes two slots: which member it is, and then the member.
            values[name] = _union_member(table, slot, field_kind)
            slot += 2
        else:
            values[name] = _field(table, slot, name, field_kind)
            slot += 1
    return getattr(schema, kind)(**values)


def _field(table: Table, slot: int, name: str, kind: str) -> Any:
    """Reads a field that is not a union. Every default in the schema is zero."""
    if kind in _STRUCT_CODES:
        return table.number(slot, _STRUCT_CODES[kind], False if kind == "bool" else 0)
    if kind == "string":
        return table.text(slot)
    if kind == "[ubyte]" and name != "dim_order":
        return table.blob(slot)
    if kind.startswith("["):
        item = kind.strip("[]")
        if item in _STRUCT_CODES:
            return table.numbers(slot, _STRUCT_CODES[item])
        return [decode(entry, item) for entry in table.tables(slot)]
    if kind in _declarations("table"):
        inner = table.table(slot)
        return decode(inner, kind) if inner else None
    # Any other type is an enum.
    number = table.number(slot, "b")
    try:
        return getattr(schema, kind)(number)
    except ValueError:
        raise Damaged(f"{number} is no {kind}") from None


def _union_member(table: Table, slot: int, union: str) -> Any:
    members = re.findall(r"\w+", _declarations("union")[union])
    number = table.number(slot, "B")
    member = table.table(slot + 1)
    if member is None or not 0 < number <= len(members):
        raise Damaged(f"it lacks one of its {union}")
    return decode(member, members[number - 1])


@cache
def _fields(table: str) -> list[tuple[str, str]]:
    """Returns the name and the type of each field of a table, in the order of their slots."""
    return re.findall(r"(\w+)\s*:\s*(\[?\w+\]?)[^;]*;", _declarations("table")[table])


@cache
def _declarations(keyword: str) -> dict[str, str]:
    """Maps the name of each `table` or `union` in the schema file to the text of its body."""
    text = (Path(schema.__file__).parent / "_serialize" / "program.fbs").read_text()
    return dict(re.findall(rf"\b{keyword} (\w+)\s*{{(.*?)}}", re.sub(r"//.*", "", text), re.DOTALL))
