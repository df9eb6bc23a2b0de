"""Where a node came from: its source line, its module, the operators it stands for, its debug handles."""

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
_INHERITED = (
    *("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom"),
    *("debug_handle", _ABSORBED_HANDLES, "delegation_tag"),
)
_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+)[^\n]*(?:\n    (?P<code>[^\n]*))?')
_TORCH_FOLDER = Path(torch.__file__).parent
_PTEKIT_FOLDER = Path(__file__).parents[2]


def descent_from(node: Node) -> list[NodeSource]:
    """A value for `meta["from_node"]`, by which ExecuTorch's developer tools match graphs."""
    return [NodeSource(node, "ptekit", NodeSourceAction.CREATE)]


def inherit(node: Node, origin: Node) -> None:
    node.meta.update({key: origin.meta[key] for key in _INHERITED if key in origin.meta})
    node.meta["from_node"] = descent_from(origin)


def absorb(node: Node, *fused: Node) -> None:
    """Records that `node` now does the work of other nodes too."""
    handles = {handle for source in (node, *fused) for handle in debug_handles(source)}
    node.meta[_ABSORBED_HANDLES] = tuple(sorted(handles))


def mark(node: Node, key: str, text: str) -> None:
    """In `meta["custom"]`, which PyTorch's retracing keeps."""
    node.meta["custom"] = {**node.meta.get("custom", {}), key: text}


def marked(node: Node, key: str) -> str | None:
    return node.meta.get("custom", {}).get(key)


def approximate(node: Node, description: str) -> None:
    """For the report, wherever the call ends up."""
    mark(node, _APPROXIMATION, description)


def approximations_of(node: Node) -> list[str]:
    return list(filter(None, [marked(node, _APPROXIMATION)]))


def remark(node: Node, description: str) -> None:
    """Like `approximate`, for what is exact but costly."""
    mark(node, _REMARK, description)


def remarks_of(node: Node) -> list[str]:
    return list(filter(None, [marked(node, _REMARK)]))


def debug_handles(node: Node) -> tuple[int, ...]:
    own = node.meta.get("debug_handle")
    return tuple(sorted({*node.meta.get(_ABSORBED_HANDLES, ()), *([] if own is None else [own])}))


def assign_debug_handles(graph: Graph) -> None:
    """Numbers, in order, the calls that have no handle yet."""
    last = max((handle for node in graph.nodes for handle in debug_handles(node)), default=0)
    for node in graph.nodes:
        if node.op not in ("placeholder", "output") and node.meta.get("debug_handle") is None:
            node.meta["debug_handle"] = last = last + 1


def ancestor_operators(node: Node) -> Iterator[str]:
    """The names of the operators that were decomposed or rewritten into this node."""
    sources = list(node.meta.get("from_node", ()))
    while sources:
        source = sources.pop()
        sources += source.from_node
        yield source.target


def modules(node: Node) -> list[tuple[str, str]]:
    """The path and class name of each module around a node, outermost first."""

    def class_name(kind: Any) -> str:
        return kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"

    return [(path, class_name(kind)) for path, kind in (node.meta.get("nn_module_stack") or {}).values()]


def module_path(node: Node) -> str:
    return modules(node)[-1][0] if modules(node) else ""


@cache
def is_in_pytorch(file: str) -> bool:
    return Path(file).is_relative_to(_TORCH_FOLDER)


@cache
def _is_in_ptekit(file: str) -> bool:
    """Says whether a file is product code, such as a task's wrapper. The models of tests are not."""
    path = Path(file)
    if not path.is_relative_to(_PTEKIT_FOLDER):
        return False
    folders = path.relative_to(_PTEKIT_FOLDER).parts
    return folders[0] in ("exir_ext", "frontend") and "tests" not in folders


def source_frame(node: Node) -> re.Match[str] | None:
    """Returns the `file`, `line` and `code` of the innermost frame in the model's code, or else in PyTorch.

    It is never a line of ptekit, so that a file's bytes do not depend on the layout of ptekit's source.
    """
    stack = _FRAME.finditer(node.meta.get("stack_trace") or "")
    frames = [frame for frame in stack if not _is_in_ptekit(frame["file"])]
    own = [frame for frame in frames if not is_in_pytorch(frame["file"])]
    return (own or frames)[-1] if frames else None


def source_line(node: Node) -> str:
    frame = source_frame(node)
    return f"{frame['file']}:{frame['line']}: {frame['code'] or ''}".rstrip(": ") if frame else ""


def file_and_line(source: str) -> str:
    """Shortens `folder/file:line: code` to `file:line`, which is all that may go into a program."""
    found = re.match(r"(.*?):(\d+)(?::|$)", source)
    # Generated code is named after a counter, which would make the bytes vary.
    return f"{PurePath(found[1]).name}:{found[2]}" if found and not source.startswith("<") else ""


def describe(node: Node) -> str:
    """Names a node in an error message."""
    module, source = module_path(node), source_line(node)
    name = display_name(aten_op(node) or node.name)
    return name + (f" in module {module}" if module else "") + (f" ({source})" if source else "")
