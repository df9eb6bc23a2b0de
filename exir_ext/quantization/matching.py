"""Matches the inputs of a calibration call with those of a method, by name or by position."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._pytree import MappingKey, tree_flatten_with_path, tree_leaves, tree_unflatten

from ptekit.exir_ext.formatting import counted
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.text import dtype_name, type_text

# The inputs of one call, flattened.
Sample = list[Any]

# How `numpy.savez` names the arrays that it is given by position.
_POSITIONAL_NAME = re.compile(r"arr_(\d+)")


class InputMismatch(Exception):
    """A method cannot accept a call. The message continues a sentence that starts with its name."""


class Signature:
    """The inputs of one method."""

    def __init__(self, program: ExportedProgram) -> None:
        specs = programs.input_specs(program).items()
        nodes = [node for node, spec in specs if spec.kind == InputKind.USER_INPUT]
        self._values = [node.meta.get("val") for node in nodes]
        # The structure of a call, with the position of each input in its place.
        args, kwargs = tree_unflatten(range(len(nodes)), program.call_spec.in_spec)
        self._structure = (*args, *kwargs.values())
        self._keywords = list(kwargs) if not args else []
        # A tensor in a dict is named by its key, and any other by the name that tracing gave it.
        leaves, _ = tree_flatten_with_path((args, kwargs))
        self._names = [
            str(path[-1].key) if isinstance(path[-1], MappingKey) else nodes[position].name
            for path, position in leaves
        ]

    def sample_from(self, call: Any) -> Sample:
        """Returns a call's inputs in the method's order and dtypes, or raises InputMismatch."""
        leaves = self._leaves_of(call)
        if len(leaves) != len(self._values):
            raise InputMismatch(f"takes {counted(len(self._values), 'input')}, not {len(leaves)}")
        return [self._converted(given, position) for position, given in enumerate(leaves)]

    def _leaves_of(self, call: Any) -> list[Any]:
        if not isinstance(call, Mapping):
            return tree_leaves(_in_order(call, self._structure))
        if set(call) == set(self._keywords):
            return tree_leaves(_in_order([call[name] for name in self._keywords], self._structure))
        if len(self._structure) == 1 and _has_same_keys(call, self._structure[0]):
            return tree_leaves(_in_order(call, self._structure[0]))
        return [call[name] for name in self._matched_names(call)]

    def _matched_names(self, call: Mapping[Any, Any]) -> list[Any]:
        """Returns the name that each input has in the call. Names that no input needs are left out."""
        matched: dict[int, Any] = {}
        for name in call:
            if numbered := _POSITIONAL_NAME.fullmatch(str(name)):
                matched[int(numbered[1])] = name
        for position, input_name in enumerate(self._names):
            # Tracing writes an argument's name in lower case.
            spellings = [name for name in call if name == input_name or str(name).lower() == input_name]
            if spellings and position not in matched and self._names.count(input_name) == 1:
                matched[position] = input_name if input_name in spellings else spellings[0]

        # An unmatched input gets an unused name, if no other unused name has a value that fits it.
        while unmatched := [position for position in range(len(self._values)) if position not in matched]:
            unused = [name for name in call if name not in matched.values()]
            for position in unmatched:
                fitting = [name for name in unused if len(call) == 1 or self._fits(call[name], position)]
                if len(fitting) == 1:
                    matched[position] = fitting[0]
                    break
            else:
                raise InputMismatch(
                    f"takes inputs named {', '.join(self._names)}, and it is not clear how "
                    f"{', '.join(map(str, call))} match them: use those names, or give the inputs "
                    "in order with no names"
                )
        return [matched[position] for position in sorted(matched)]

    def _fits(self, given: Any, position: int) -> bool:
        try:
            self._converted(given, position)
        except InputMismatch:
            return False
        return True

    def _converted(self, given: Any, position: int) -> Any:
        """Converts a value for an input, since samples often lack the batch axis or have another dtype."""
        wanted = self._values[position]
        if not torch.is_tensor(wanted):
            return given
        shape = [size if isinstance(size, int) else "any" for size in wanted.shape]
        takes = f"takes {type_text(wanted.dtype, shape)} as input {position}"
        if not torch.is_tensor(given):
            raise InputMismatch(f"{takes}, not a {type(given).__name__}")
        if given.dim() == wanted.dim() - 1:
            given = given.unsqueeze(0)
        has_shape = given.dim() == wanted.dim() and all(
            size in (actual, "any") for actual, size in zip(given.shape, shape, strict=True)
        )
        if not has_shape or not _may_convert(given, wanted.dtype):
            raise InputMismatch(f"{takes}, not {type_text(given.dtype, given.shape)}")
        if given.isnan().any():
            raise InputMismatch(f"is given NaN in input {position}")
        converted = given.to(wanted.dtype)
        if converted is not given and not _keeps_values(given, converted):
            raise InputMismatch(f"{takes}, which cannot hold these {dtype_name(given.dtype)} values")
        return converted


def _has_same_keys(given: Any, template: Any) -> bool:
    return isinstance(given, Mapping) and isinstance(template, Mapping) and set(given) == set(template)


def _in_order(given: Any, template: Any) -> Any:
    """Replaces each dict in `given` by its values, in the order that their keys have in `template`."""
    if _has_same_keys(given, template):
        return [_in_order(given[key], template[key]) for key in template]
    if isinstance(given, Mapping) and isinstance(template, Mapping):
        raise InputMismatch(
            f"takes a dict of {', '.join(map(str, template))}, not of {', '.join(map(str, given))}"
        )
    if isinstance(given, list | tuple) and isinstance(template, list | tuple) and len(given) == len(template):
        return [_in_order(one, other) for one, other in zip(given, template, strict=True)]
    return given


def _may_convert(given: torch.Tensor, wanted: torch.dtype) -> bool:
    if given.is_complex() or wanted.is_complex:
        return given.is_complex() and wanted.is_complex
    if wanted.is_floating_point and not given.is_floating_point() and given.element_size() <= 2:
        # Unless they are a mask, such integers are most likely pixels or audio that have not been normalized.
        return given.bool().double().equal(given.double())
    return True


def _keeps_values(given: torch.Tensor, converted: torch.Tensor) -> bool:
    """Says whether a conversion was exact. A float may round to another float, but may not overflow."""
    if given.is_complex() or (given.is_floating_point() and converted.is_floating_point()):
        return converted.isinf().equal(given.isinf())
    return converted.double().equal(given.double())
