"""Writes JSON that any parser reads. Python's own writer gives bare `NaN` and `Infinity`."""

import json
import math


def json_text(data: object, indent: int = 2) -> str:
    """Returns JSON in which a number that is not finite is the string "NaN", "Infinity" or "-Infinity"."""
    return json.dumps(_with_finite_numbers(data), indent=indent, default=str, allow_nan=False)


def _with_finite_numbers(data: object) -> object:
    if isinstance(data, dict):
        return {key: _with_finite_numbers(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_with_finite_numbers(item) for item in data]
    if isinstance(data, float) and not math.isfinite(data):
        return json.dumps(data)
    return data
