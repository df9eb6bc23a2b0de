"""The XNNPACK backend's record, around ExecuTorch's partitioner and compiler, which it imports lazily."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from executorch.exir.backend.backend_details import PreprocessResult
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.backends.xnnpack.kernels import encodings_for, int8_saving, rounds_input
from ptekit.backends.xnnpack.payload import describe
from ptekit.backends.xnnpack.refusals import reason_to_refuse
from ptekit.backends.xnnpack.transforms import TRANSFORMS
from ptekit.exir_ext.backend import (
    Backend,
    Int8Costs,
    NativeParts,
    Options,
    Precisions,
    Preprocessor,
    Runtime,
    Verdict,
    Wrapped,
)
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import is_getitem
from ptekit.exir_ext.torch_internals import computing_shapes, fake_mode_of, is_contiguous
from ptekit.exir_ext.wheel import executorch_file

_ACCEPTED = Verdict(True, "XNNPACK takes it")
_DEFAULT_REASON = "XNNPACK has no operator for it, in this dtype and shape"


class XnnpackBackend(Preprocessor):
    """Compiles a partition in ptekit's direct flow.

    It does not derive from BackendDetails, so ExecuTorch's standard flow never finds it.
    """

    @staticmethod
    def build(program: ExportedProgram, options: Options) -> PreprocessResult:
        from ptekit.backends.xnnpack.compiler import compile_partition

        _declare_contiguous(program)
        with _without_source_metadata(program):
            return compile_partition(program)


def _declare_contiguous(program: ExportedProgram) -> None:
    """Makes every tensor of a partition contiguous if one at its boundary was traced as channels-last.

    ptekit passes a delegate only contiguous tensors, which XNNPACK would take to be in the traced order.
    """
    boundary = [*programs.user_inputs(program), *programs.outputs(program.graph)]
    if not any(x.dim() == 4 and not is_contiguous(x) for node in boundary for x in programs.tensors_of(node)):
        return
    for node in program.graph.nodes:
        value = node.meta.get("val")
        if torch.is_tensor(value) and not is_contiguous(value):
            with computing_shapes(fake_mode_of([value])):
                node.meta["val"] = torch.empty(value.shape, dtype=value.dtype)
            if node.kwargs.get("dim_order"):
                node.update_kwarg("dim_order", list(range(value.dim())))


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
    from ptekit.backends.xnnpack.partitioner import QuantizedXnnpackPartitioner

    return QuantizedXnnpackPartitioner()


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
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    partitioner = XnnpackPartitioner()
    with _without_source_metadata(program), _logged_reasons() as reasons:
        taken = {node for match in partitioner.get_matched_nodes_from_configs(program) for node in match}
    constants = programs.constants(program)
    for node in list(taken):
        if reason := reason_to_refuse(node, constants.__contains__):
            reasons[node.name] = reason
            taken.remove(node)
    return {
        node: _ACCEPTED if node in taken else Verdict(False, reasons.get(node.name) or _DEFAULT_REASON)
        for node in program.graph.nodes
        if node.op == "call_function" and not is_getitem(node)
    }


BACKEND = Backend(
    name="xnnpack",
    summary="CPUs, through ExecuTorch's own XNNPACK backend. Give it last",
    details=XnnpackBackend,
    transforms=TRANSFORMS,
    verdict=lambda *_: Verdict(False, "XNNPACK decides only on whole programs"),
    passes_sizes=False,
    find_runtime=lambda: Runtime("ExecuTorch's XNNPACK runtime"),
    describe=describe,
    encodings=encodings_for,
    int8_costs=Int8Costs(int8_saving),
    precisions=lambda _: Precisions(rounds_input=rounds_input),
    native_parts=lambda: NativeParts(
        [executorch_file("lib/libexecutorch_backend_xnnpack.so")], needs_cpu_libraries=True
    ),
    wraps=Wrapped(_partitioner, _verdicts),
)
