"""ExecuTorch's partitioner decides, and its compiler compiles. Both are imported only if needed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from executorch.exir.backend.backend_details import PreprocessResult
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.backend import Backend, NativeParts, Options, Preprocessor, Runtime, Verdict, Wrapped
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import aten, is_getitem
from ptekit.exir_ext.transforms import Transform, drop_dead_code
from ptekit.exir_ext.wheel import executorch_file

_TAKEN, _NOT_TAKEN = (
    Verdict(True, "XNNPACK takes it"),
    "XNNPACK has no operator for it, in this dtype and shape",
)


class XnnpackBackend(Preprocessor):
    """No BackendDetails, so ExecuTorch finds only its own class of this name."""

    @staticmethod
    def build(program: ExportedProgram, options: Options) -> PreprocessResult:
        from executorch.backends.xnnpack import xnnpack_preprocess

        program.graph_module.recompile()
        with _without_sources(program):
            return xnnpack_preprocess.XnnpackBackend.preprocess(program, [])


@Transform
def _turn_weights(editor: Editor) -> None:
    """A linear layer is a product with a transposed weight by now, and XNNPACK wants that stored."""
    for node in editor.calls(aten.permute.default):
        if (weight := editor.viewed_constant(node)) is not None and all(
            user.op != "output" for user in node.users
        ):
            editor.replace(node, editor.add_constant(weight.contiguous(), node.name))


@contextmanager
def _without_sources(program: ExportedProgram) -> Iterator[None]:
    """By these, stock would take a product for the linear layer that it came from, with the old weight."""
    keys = ("source_fn_stack", "torch_fn", "nn_module_stack")
    sources = {
        node: {key: node.meta.pop(key) for key in keys if key in node.meta} for node in program.graph.nodes
    }
    try:
        yield
    finally:
        for node, source in sources.items():
            node.meta.update(source)


def _partitioner() -> Partitioner:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return XnnpackPartitioner()


@contextmanager
def _objections() -> Iterator[dict[str, str]]:
    """By node name. The partitioner gives its reasons only to its log."""
    found: dict[str, str] = {}

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if isinstance(node := getattr(record.msg, "node", None), Node):
                found[node.name] = str(getattr(record.msg, "reason", ""))

    logger, listener = logging.getLogger("executorch.backends.xnnpack.partition.config"), Listener()
    level, propagates = logger.level, logger.propagate
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    logger.addHandler(listener)
    try:
        yield found
    finally:
        logger.removeHandler(listener)
        logger.setLevel(level)
        logger.propagate = propagates


def _verdicts(program: ExportedProgram) -> dict[Node, Verdict]:
    partitioner: Any = _partitioner()
    with _without_sources(program), _objections() as reasons:
        taken = {node for match in partitioner.get_matched_nodes_from_configs(program) for node in match}
    return {
        node: _TAKEN if node in taken else Verdict(False, reasons.get(node.name) or _NOT_TAKEN)
        for node in program.graph.nodes
        if node.op == "call_function" and not is_getitem(node)
    }


BACKEND = Backend(
    name="xnnpack",
    summary="CPUs, through ExecuTorch's own XNNPACK backend. Give it last",
    details=XnnpackBackend,
    transforms=(_turn_weights, drop_dead_code),
    verdict=lambda *_: Verdict(False, "XNNPACK judges only whole programs"),
    passes_sizes=False,
    find_runtime=lambda: Runtime("ExecuTorch's XNNPACK runtime"),
    native_parts=lambda: NativeParts([executorch_file("lib/libexecutorch_backend_xnnpack.so")]),
    wraps=Wrapped(_partitioner, _verdicts),
)
