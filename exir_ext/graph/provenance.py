"""Where a node came from: its source line, its module, the operators it replaces and its debug handles."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePath
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.traceback import NodeSource, NodeSourceAction

from ptekit.exir_ext.graph.operators import aten_op, display_name

_ABSORBED_HANDLES = "ptekit_absorbed_handles"
_APPROXIMATION = "ptekit_approximation"
_REMARK = "ptekit_remark"
# A new node takes these meta keys from the node that it is derived from.
_INHERITED = (
    *("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom"),
    *("debug_handle", _ABSORBED_HANDLES, "delegation_tag"),
)
_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+)[^\n]*(?:\n    (?P<code>[^\n]*))?')
_TORCH_FOLDER = Path(torch.__file__).parent
_PTEKIT_FOLDER = Path(__file__).parents[2]


def descent_from(node: Node) -> list[NodeSource]:
    """Returns the `meta["from_node"]` of a node derived from this one. ExecuTorch's devtools match by it."""
    return [NodeSource(node, "ptekit", NodeSourceAction.CREATE)]


def inherit(node: Node, origin: Node) -> None:
    """Gives a new node the source line, module, marks and debug handles of the node that it derives from."""
    node.meta.update({key: origin.meta[key] for key in _INHERITED if key in origin.meta})
    node.meta["from_node"] = descent_from(origin)


def absorb(node: Node, *fused: Node) -> None:
    """Records that `node` also does the work of the fused nodes, by adding their debug handles to its own."""
    handles = {handle for source in (node, *fused) for handle in debug_handles(source)}
    node.meta[_ABSORBED_HANDLES] = tuple(sorted(handles))


def mark(node: Node, key: str, text: str) -> None:
    """Attaches text to a node under a key. It goes into `meta["custom"]`, which PyTorch's retracing keeps."""
    node.meta["custom"] = {**node.meta.get("custom", {}), key: text}


def marked(node: Node, key: str) -> str | None:
    """Returns the text that `mark` attached to a node under a key, if there is any."""
    return node.meta.get("custom", {}).get(key)


def approximate(node: Node, description: str) -> None:
    """Marks a call as an approximation, which the report lists whichever backend runs the call."""
    mark(node, _APPROXIMATION, description)


def approximations_of(node: Node) -> list[str]:
    description = marked(node, _APPROXIMATION)
    return [description] if description else []


def add_note(node: Node, description: str) -> None:
    """Attaches a note for the report to a call that is exact but costly."""
    mark(node, _REMARK, description)


def notes_of(node: Node) -> list[str]:
    description = marked(node, _REMARK)
    return [description] if description else []


def debug_handles(node: Node) -> tuple[int, ...]:
    """Returns, in ascending order, the debug handles of a node and of the nodes that were fused into it."""
    handles = set(node.meta.get(_ABSORBED_HANDLES, ()))
    if (handle := node.meta.get("debug_handle")) is not None:
        handles.add(handle)
    return tuple(sorted(handles))


def assign_debug_handles(graph: Graph) -> None:
    """Gives the next unused debug handle, in graph order, to each call that has none."""
    last = max((handle for node in graph.nodes for handle in debug_handles(node)), default=0)
    for node in graph.nodes:
        if node.op not in ("placeholder", "output") and node.meta.get("debug_handle") is None:
            last += 1
            node.meta["debug_handle"] = last


def ancestor_operators(node: Node) -> Iterator[str]:
    """Yields the names of the operators that were decomposed or rewritten into this node."""
    sources = list(node.meta.get("from_node", ()))
    while sources:
        source = sources.pop()
        sources += source.from_node
        yield source.target


def modules(node: Node) -> list[tuple[str, str]]:
    """Returns the path and class name of each module around a node, outermost first."""

    def class_name(kind: Any) -> str:
        return kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"

    return [(path, class_name(kind)) for path, kind in (node.meta.get("nn_module_stack") or {}).values()]


def module_path(node: Node) -> str:
    """Returns the path of the innermost module around a node, or an empty string if there is none."""
    return modules(node)[-1][0] if modules(node) else ""


@cache
def is_in_pytorch(file: str) -> bool:
    """Says whether a file is PyTorch's, or is code that it generated, as it does around `torch.cond`."""
    return Path(file).is_relative_to(_TORCH_FOLDER) or file.startswith("<eval_with_key>")


@cache
def is_in_ptekit(file: str) -> bool:
    """Says whether a file is product code, such as a task's wrapper. Models that test it are not."""
    path = Path(file)
    if not path.is_relative_to(_PTEKIT_FOLDER):
        return False
    folders = path.relative_to(_PTEKIT_FOLDER).parts
    return folders[0] in ("exir_ext", "frontend") and {"tests", "conformance"}.isdisjoint(folders)


def source_frame(node: Node) -> re.Match[str] | None:
    """Returns the `file`, `line` and `code` of the innermost frame in the model's code, or else in PyTorch.

    It is never a line of ptekit, so that a file's bytes do not depend on the layout of ptekit's source.
    """
    stack = _FRAME.finditer(node.meta.get("stack_trace") or "")
    frames = [frame for frame in stack if not is_in_ptekit(frame["file"])]
    model_frames = [frame for frame in frames if not is_in_pytorch(frame["file"])]
    return (model_frames or frames)[-1] if frames else None


def source_line(node: Node) -> str:
    """Returns where a node was traced from as `file:line: code`, or an empty string if that is unknown."""
    frame = source_frame(node)
    return f"{frame['file']}:{frame['line']}: {frame['code'] or ''}".rstrip(": ") if frame else ""


def file_and_line(source: str) -> str:
    """Shortens `folder/file:line: code` to `file:line`, which is all that may go into a program."""
    match = re.match(r"(.*?):(\d+)(?::|$)", source)
    # Generated code is named after a counter, which would make the bytes vary.
    return f"{PurePath(match[1]).name}:{match[2]}" if match and not source.startswith("<") else ""


def describe(node: Node) -> str:
    """Describes a node for an error message, by its operator, module and source line."""
    description = display_name(aten_op(node) or node.name)
    if module := module_path(node):
        description += f" in module {module}"
    if source := source_line(node):
        description += f" ({source})"
    return description
