"""Every use of a private ExecuTorch name, so that a new release needs checking in one place."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from executorch.exir import EdgeCompileConfig
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.dialects._ops import ops as dialect_ops
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.exir.passes.executorch_prim_ops_registry import _EXECUTORCH_SYM_OPS
from executorch.exir.program._program import _generate_edge_program
from executorch.exir.tracer import _default_decomposition_table
from torch._ops import OpOverload
from torch.export import ExportedProgram

# The placeholder meta key that makes the emitter store a mutated buffer's initial value.
KEEP_INITIAL_VALUE = "et_init_buffer"


def unwrap_edge_operator(target: Any) -> Any:
    return target._op if isinstance(target, EdgeOpOverload) else target


def edge_operator(op: OpOverload) -> Any:
    name, overload = op.__name__.split(".")
    return getattr(getattr(getattr(dialect_ops.edge, op.namespace), name), overload)


def is_built_into_runtime(target: Any) -> bool:
    """Whether the runtime's core has this size operator, with no kernel library."""
    return target in _EXECUTORCH_SYM_OPS


@cache
def core_decompositions() -> Mapping[OpOverload, Callable[..., Any]]:
    """How ExecuTorch reduces ATen to the operators that its CPU kernels cover."""
    return dict(_default_decomposition_table().items())


def convert_to_edge(program: ExportedProgram) -> ExportedProgram:
    """The half of `to_edge` that follows decomposition. It changes `program`."""
    return _generate_edge_program(unchecked_edge_config(), program)


def unchecked_edge_config() -> EdgeCompileConfig:
    """Admits operators outside core ATen; what matters is whether the runtime has a kernel."""
    return EdgeCompileConfig(_check_ir_validity=False)


def named_data_store(blobs: Mapping[str, bytes], alignment: int) -> Any:
    """The `data_store_output` of a PreprocessResult."""
    store = NamedDataStore()
    for key, blob in blobs.items():
        store.add_named_data(key, blob, alignment)
    return store.get_named_data_store_output()


def named_blobs(store: Any) -> dict[str, bytes]:
    """The reverse of `named_data_store`."""
    entries = store.pte_data if store else {}
    return {key: store.buffers[entry.buffer_index] for key, entry in entries.items()}


def parse_pte(buffer: bytes) -> Any:
    """A file's `program`, `mutable_data` and `named_data`."""
    return deserialize_pte_binary(buffer)


def program_size(program: Any) -> int:
    """The length of `program.buffer`, without joining its parts in memory."""
    return len(program._pte_data)
