"""Splits the values of a partition that ExecuTorch's compiler would wrongly make into one."""

from collections.abc import Hashable

from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, family, first_input

_LAYERS = ("addmm", "mm", "linear", "quantized_linear", "convolution", "prelu")
_CLONES = ("clone", "_clone_dim_order")


def needs_separate_values(program: ExportedProgram) -> bool:
    """Says whether `separate_values` may have anything to do in a partition of this program."""
    clones = (node for node in program.graph.nodes if family(node) in _CLONES)
    return any(len(first_input(clone).users) > 1 for clone in clones) or any(
        len(_users_by_role(constant)) > 1 for constant in programs.constants(program)
    )


def separate_values(program: ExportedProgram) -> None:
    editor = Editor(program)
    _separate_constants(editor)
    _separate_outputs(editor)
    editor.commit()


def _separate_constants(editor: Editor) -> None:
    """Gives a constant a placeholder for each of its roles. The file still stores equal bytes once.

    The compiler lays out a constant for its first user, and the runtime frees one that a layer has packed.
    """
    for constant, value in list(editor.constants.items()):
        for users in _users_by_role(constant)[1:]:
            duplicate = editor.add_constant(value, constant.name)
            for user in users:
                user.replace_input_with(constant, duplicate)


def _users_by_role(constant: Node) -> list[list[Node]]:
    """Groups a constant's users. The layers of a group pack it alike, and one group has all other calls."""
    groups: dict[Hashable, list[Node]] = {}
    for user in constant.users:
        role = None
        if family(user) in _LAYERS:
            args = arguments(user)
            names = tuple(name for name, operand in args.items() if operand is constant)
            role = family(user), names, args.get("transposed"), args.get("groups")
        groups.setdefault(role, []).append(user)
    return list(groups.values())


def _separate_outputs(editor: Editor) -> None:
    """Replaces a clone by a permute that moves nothing, if two outputs would be one value without it."""
    outputs = programs.outputs(editor.graph)
    originals = [_before_clones(output) for output in outputs]
    for output, original in zip(outputs, originals, strict=True):
        if output is not original and originals.count(original) > 1:
            axes = list(range(output.meta["val"].dim()))
            # XNNPACK cannot permute a scalar.
            op = aten.permute_copy.default if axes else aten.view_copy.default
            editor.replace(output, editor.call(output, op, original, axes))


def _before_clones(node: Node) -> Node:
    return _before_clones(first_input(node)) if family(node) in _CLONES else node
