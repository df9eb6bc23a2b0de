"""Makes the manifest's JSON Schema from the dataclasses of its layout and of its steps."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from ptekit.frontend.records.image_steps import STEPS
from ptekit.frontend.records.manifest.layout import VERSION, Manifest, StepData
from ptekit.frontend.records.processing.step import step_kinds

Schema = dict[str, Any]

_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string", NoneType: "null"}


def manifest_schema() -> Schema:
    """Returns the schema. Its objects allow further properties, which later releases may add."""
    steps: dict[str, type] = {**STEPS, **step_kinds()}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"ptekit's manifest, version {VERSION}",
        **_object(Manifest),
        "$defs": {"step": {"oneOf": [_step(name, kind) for name, kind in steps.items()]}},
    }


def _step(name: str, kind: type) -> Schema:
    schema = _object(kind)
    schema["properties"] = {"step": {"const": name}, **schema["properties"]}
    schema["required"] = list(schema["properties"])
    return {"title": name, **schema}


def _object(kind: Any) -> Schema:
    annotations = get_type_hints(kind)
    properties = {field.name: _schema_of(annotations[field.name]) for field in fields(kind)}
    return {
        "description": " ".join(inspect.cleandoc(kind.__doc__).split()),
        "type": "object",
        "properties": properties,
        "required": list(properties),
    }


def _schema_of(annotation: Any) -> Schema:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if annotation is Any:
        return {}
    if annotation is StepData:
        return {"$ref": "#/$defs/step"}
    if annotation in _SCALARS:
        return {"type": _SCALARS[annotation]}
    if is_dataclass(annotation):
        return _object(annotation)
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin in (Union, UnionType):
        return {"anyOf": [_schema_of(argument) for argument in arguments]}
    if origin in (Sequence, list, tuple):
        return {"type": "array", "items": _schema_of(arguments[0])}
    if origin in (Mapping, dict):
        return {"type": "object", "additionalProperties": _schema_of(arguments[1])}
    raise TypeError(f"a manifest cannot hold a {annotation}")
