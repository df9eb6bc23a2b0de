"""Every fragile use of PyTorch's internals, so that a new release needs checking in one place.

Inductor's are the CUDA backend's own. The classes of operators, and `pytree`, may be used anywhere.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._export.verifier import TrainingIRVerifier, Verifier
from torch._guards import detect_fake_mode
from torch._higher_order_ops.auto_functionalize import (
    auto_functionalized_dense,
    auto_functionalized_v2_dense,
    get_mutable_args,
)
from torch._ops import OpOverload
from torch._prims_common import is_contiguous_or_false
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import is_fake
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export import ExportedProgram
from torch.export._trace import _ignore_backend_decomps
from torch.export.graph_signature import ExportGraphSignature
from torch.fx import Graph, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.nn.modules.dropout import _DropoutNd as DropoutBase
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.value_ranges import bound_sympy

__all__ = [
    "ConstantSource",
    "DropoutBase",
    "FakeTensorMode",
    "FloorDiv",
    "NormBase",
    "bound_sympy",
    "is_fake",
]

# Each of PyTorch's functional wrappers around an in-place call, and its definition with no copies of its own.
UNWRAPPED: Mapping[Any, Callable[..., Any]] = {
    torch.ops.higher_order.auto_functionalized: partial(
        auto_functionalized_dense, _only_clone_these_tensors=()
    ),
    torch.ops.higher_order.auto_functionalized_v2: partial(
        auto_functionalized_v2_dense, _only_clone_these_bases=()
    ),
}


def wrapped_writes(node: Node) -> list[str]:
    """The keywords of a call of one of UNWRAPPED that hold what it writes to."""
    wrapped: Any = node.args[0]
    return ["_all_bases"] if "_all_bases" in node.kwargs else get_mutable_args(wrapped)[0]


def with_graph(program: ExportedProgram, graph: Graph, signature: ExportGraphSignature) -> ExportedProgram:
    """A program like `program`, on the same weights, with another graph.

    The constructor would verify the graph and compile it to Python, which takes longer than lowering it.
    """
    changed = copy.copy(program)
    changed._graph_module = _LazyGraphModule(program.graph_module, graph)
    changed._graph_module.meta.update(program.graph_module.meta)
    changed._range_constraints = dict(program.range_constraints)
    changed._module_call_graph = copy.deepcopy(program.module_call_graph)
    set_inputs_and_outputs(changed, signature, program.state_dict, program.constants)
    return changed


def set_inputs_and_outputs(
    program: ExportedProgram,
    signature: ExportGraphSignature,
    state_dict: Mapping[str, Any],
    constants: Mapping[str, Any],
) -> None:
    """As new objects, because programs derived from one another share the old ones."""
    program._graph_signature = signature
    program._state_dict, program._constants = dict(state_dict), dict(constants)


def set_dialect(program: ExportedProgram, *, is_functional: bool) -> None:
    """ATEN or TRAINING. A program's verifier is what records it."""
    program._verifiers = [Verifier if is_functional else TrainingIRVerifier]


def retrace(program: ExportedProgram, decompositions: Mapping[Any, Any]) -> None:
    """`run_decompositions`, in place."""
    vars(program).update(vars(program.run_decompositions(dict(decompositions))))


def is_erased(node: Node) -> bool:
    return node._erased


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch defines an operator in terms of others."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def is_contiguous(tensor: torch.Tensor) -> bool:
    """`tensor.is_contiguous()`, without a guard on symbolic sizes."""
    return bool(is_contiguous_or_false(tensor))


def has_symbolic_layout(tensor: torch.Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides


def fake_mode_of(values: Iterable[Any]) -> FakeTensorMode:
    """That of the fake tensors among these, or else a new one."""
    return detect_fake_mode(list(values)) or FakeTensorMode()


@contextmanager
def computing_shapes(mode: FakeTensorMode) -> Iterator[None]:
    """Operators give fake results here, with symbolic sizes too."""
    with mode, enable_python_dispatcher(), torch.no_grad():
        yield


def portable_decompositions() -> Any:
    """A context in which composites such as `lstm` pick no operator of MKL-DNN, which no runtime has."""
    return _ignore_backend_decomps()


def functionalized(function: Callable[..., Any]) -> Callable[..., Any]:
    return dispatch_functionalize(function, FunctionalTensorMode())


def forget_traced_calls(argument_type: type) -> None:
    """Drops those with such an argument from PyTorch's process-wide cache, which would keep it alive."""
    for call in list(FakeTensorMode.cache):
        if any(isinstance(part, argument_type) for part in call.key):
            del FakeTensorMode.cache[call]
