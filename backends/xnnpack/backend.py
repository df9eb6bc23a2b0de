"""The XNNPACK backend's record, around ExecuTorch's partitioner and compiler, which it imports lazily."""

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

_ACCEPTED = Verdict(True, "XNNPACK takes it")
_DEFAULT_REASON = "XNNPACK has no operator for it, in this dtype and shape"


class XnnpackBackend(Preprocessor):
    """Compiles a partition with ExecuTorch's own XNNPACK backend.

    It does not derive from BackendDetails, so ExecuTorch finds only its own class of this name.
    """

    @staticmethod
    def build(program: ExportedProgram, options: Options) -> PreprocessResult:
        from executorch.backends.xnnpack import xnnpack_preprocess

        program.graph_module.recompile()
        with _without_source_metadata(program):
            return xnnpack_preprocess.XnnpackBackend.preprocess(program, [])


@Transform
def _fold_weight_permutes(editor: Editor) -> None:
    """Replaces each permute of a constant by the permuted constant.

    By this stage a linear layer is a matmul with a transposed weight, and XNNPACK needs that to be a
    constant.
    """
    for node in editor.calls(aten.permute.default):
        weight = editor.viewed_constant(node)
        if weight is not None and all(user.op != "output" for user in node.users):
            editor.replace(node, editor.add_constant(weight.contiguous(), node.name))


@contextmanager
def _without_source_metadata(program: ExportedProgram) -> Iterator[None]:
    """Hides which module and function each node came from.

    From that metadata, ExecuTorch would take a matmul for the original linear layer, with its old weight.
    """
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
def _logged_reasons() -> Iterator[dict[str, str]]:
    """Collects the partitioner's reasons for declining nodes, by node name. It gives them only to its log."""
    reasons: dict[str, str] = {}

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if isinstance(node := getattr(record.msg, "node", None), Node):
                reasons[node.name] = str(getattr(record.msg, "reason", ""))

    logger = logging.getLogger("executorch.backends.xnnpack.partition.config")
    listener = Listener()
    level = logger.level
    propagates = logger.propagate
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    logger.addHandler(listener)
    try:
        yield reasons
    finally:
        logger.removeHandler(listener)
        logger.setLevel(level)
        logger.propagate = propagates


def _verdicts(program: ExportedProgram) -> dict[Node, Verdict]:
    partitioner: Any = _partitioner()
    with _without_source_metadata(program), _logged_reasons() as reasons:
        taken = {node for match in partitioner.get_matched_nodes_from_configs(program) for node in match}
    return {
        node: _ACCEPTED if node in taken else Verdict(False, reasons.get(node.name) or _DEFAULT_REASON)
        for node in program.graph.nodes
        if node.op == "call_function" and not is_getitem(node)
    }


BACKEND = Backend(
    name="xnnpack",
    summary="CPUs, through ExecuTorch's own XNNPACK backend. Give it last",
    details=XnnpackBackend,
    transforms=(_fold_weight_permutes, drop_dead_code),
    verdict=lambda *_: Verdict(False, "XNNPACK decides only on whole programs"),
    passes_sizes=False,
    find_runtime=lambda: Runtime("ExecuTorch's XNNPACK runtime"),
    native_parts=lambda: NativeParts(
        [executorch_file("lib/libexecutorch_backend_xnnpack.so")], needs_cpu_libraries=True
    ),
    wraps=Wrapped(_partitioner, _verdicts),
)
