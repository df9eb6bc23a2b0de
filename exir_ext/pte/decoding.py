"""Decodes a program's flatbuffer into ExecuTorch's dataclasses, as its schema file lays them out."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from executorch.exir import schema

from ptekit.exir_ext.pte.flatbuffer import Damaged, Table

_CODES = {"bool": "?", "byte": "b", "ubyte": "B", "int": "i", "uint": "I", "uint32": "I", "double": "d"}
_CODES |= {"long": "q", "int64": "q", "uint64": "Q"}


def decode(table: Table, kind: str) -> Any:
    values, slot = {}, 0
    for name, field_kind in _fields(kind):
        # A union takes two slots: which member it is, then the member.
        if field_kind in _declarations("union"):
            values[name], slot = _member(table, slot, field_kind), slot + 2
        else:
            values[name], slot = _field(table, slot, name, field_kind), slot + 1
    return getattr(schema, kind)(**values)


def _field(table: Table, slot: int, name: str, kind: str) -> Any:
    """Every default in the schema is zero."""
    if kind in _CODES:
        return table.number(slot, _CODES[kind], False if kind == "bool" else 0)
    if kind == "string":
        return table.text(slot)
    if kind == "[ubyte]" and name != "dim_order":
        return table.blob(slot)
    if kind.startswith("["):
        item = kind.strip("[]")
        if item in _CODES:
            return table.numbers(slot, _CODES[item])
        return [decode(each, item) for each in table.tables(slot)]
    if kind in _declarations("table"):
        return (inner := table.table(slot)) and decode(inner, kind)
    number = table.number(slot, "b")
    try:
        return getattr(schema, kind)(number)
    except ValueError:
        raise Damaged(f"{number} is no {kind}") from None


def _member(table: Table, slot: int, union: str) -> Any:
    members = re.findall(r"\w+", _declarations("union")[union])
    number, member = table.number(slot, "B"), table.table(slot + 1)
    if member is None or not 0 < number <= len(members):
        raise Damaged(f"it lacks one of its {union}")
    return decode(member, members[number - 1])


@cache
def _fields(table: str) -> list[tuple[str, str]]:
    return re.findall(r"(\w+)\s*:\s*(\[?\w+\]?)[^;]*;", _declarations("table")[table])


@cache
def _declarations(keyword: str) -> dict[str, str]:
    """The body of each, by name."""
    text = (Path(schema.__file__).parent / "_serialize" / "program.fbs").read_text()
    return dict(re.findall(rf"\b{keyword} (\w+)\s*{{(.*?)}}", re.sub(r"//.*", "", text), re.DOTALL))
