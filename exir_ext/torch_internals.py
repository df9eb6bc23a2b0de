"""Every fragile use of PyTorch's internals, so that a new release needs checking in one place.

Inductor's internals are used in the CUDA backend instead. The operator classes and `pytree` may be used
anywhere. Modules that would import Dynamo are imported inside functions: reading a file needs none of them.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from traceback import FrameSummary
from types import SimpleNamespace
from typing import Any

import sympy
import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._export.verifier import SpecViolationError, TrainingIRVerifier, Verifier
from torch._guards import SLoc, detect_fake_mode
from torch._higher_order_ops.auto_functionalize import (
    auto_functionalized_dense,
    auto_functionalized_v2_dense,
    get_mutable_args,
)
from torch._ops import OpOverload
from torch._prims_common import is_contiguous_or_false
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager, is_fake
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export import ExportedProgram
from torch.export.dynamic_shapes import (
    _combine_args_for_tracing,
    _normalize_dynamic_shapes,
    _tree_map_with_path,
)
from torch.export.graph_signature import ExportGraphSignature
from torch.fx import Graph, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.nn.modules.dropout import _DropoutNd as DropoutBase
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves_with_path
from torch.utils._sympy.functions import FloorDiv, Max, Min
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ptekit.exir_ext.errors import UsageError

__all__ = [
    "DropoutBase",
    "FakeTensorMode",
    "FloorDiv",
    "Max",
    "Min",
    "NormBase",
    "SLoc",
    "SpecViolationError",
    "ValueRanges",
    "bound_sympy",
    "is_fake",
    "is_traceable_wrapper_subclass",
]

# Maps each `auto_functionalized` wrapper around an in-place call to a definition of it that clones nothing.
UNWRAPPED: Mapping[Any, Callable[..., Any]] = {
    torch.ops.higher_order.auto_functionalized: partial(
        auto_functionalized_dense, _only_clone_these_tensors=()
    ),
    torch.ops.higher_order.auto_functionalized_v2: partial(
        auto_functionalized_v2_dense, _only_clone_these_bases=()
    ),
}


def wrapped_writes(node: Node) -> list[str]:
    """Returns the keywords that hold the mutated arguments of a call to one of the wrappers in UNWRAPPED."""
    wrapped: Any = node.args[0]
    if "_all_bases" in node.kwargs:
        return ["_all_bases"]
    names, _types = get_mutable_args(wrapped)
    return names


def with_graph(program: ExportedProgram, graph: Graph, signature: ExportGraphSignature) -> ExportedProgram:
    """Returns a program with `program`'s weights and another graph.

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
    """Replaces a program's signature and weights. It makes new dicts, since derived programs share them."""
    program._graph_signature = signature
    program._state_dict = dict(state_dict)
    program._constants = dict(constants)


def set_dialect(program: ExportedProgram, *, is_functional: bool) -> None:
    """Sets a program's dialect to ATEN or TRAINING, by replacing the verifier that records it."""
    program._verifiers = [Verifier if is_functional else TrainingIRVerifier]


def retrace(program: ExportedProgram, decompositions: Mapping[Any, Any]) -> None:
    """Applies `run_decompositions` to a program in place."""
    vars(program).update(vars(program.run_decompositions(dict(decompositions))))


def constant_source(name: str) -> Any:
    """Returns the Dynamo source that a ShapeEnv wants for each new symbol."""
    from torch._dynamo.source import ConstantSource

    return ConstantSource(name)


def device_interface(device_type: str) -> Any:
    """Returns the class through which Dynamo and Inductor query a type of device."""
    from torch._dynamo.device_interface import get_interface_for_device

    return get_interface_for_device(device_type)


def register_device_interface(device_type: str, interface: Any) -> None:
    from torch._dynamo.device_interface import register_interface_for_device

    register_interface_for_device(device_type, interface)


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the module's own dict of buffers, which includes the buffers that are None."""
    return module._buffers


def wrapper_tensor(
    subclass: Any, shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype
) -> Any:
    """Returns a CPU tensor with no memory, of a subclass whose `__torch_dispatch__` runs its operators."""
    return torch.Tensor._make_wrapper_subclass(subclass, shape, strides, offset, dtype=dtype)


def without_subclass_functions() -> Any:
    """Returns a context in which calls skip the `__torch_function__` of tensor subclasses."""
    return torch._C.DisableTorchFunctionSubclass()


def onednn_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Computes `F.linear` with oneDNN if PyTorch has it. On AMD's processors, that is twice MKL's speed."""
    if not torch.backends.mkldnn.is_available():
        return torch.nn.functional.linear(x, weight)
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def stack_trace_anchors() -> set[tuple[str, str]]:
    """Returns the file and the name of each function but `forward` that a node's stack trace shows."""
    return torch.fx.proxy._STACK_TRACE_ANCHORS


def is_erased(node: Node) -> bool:
    return node._erased


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    """Says whether PyTorch defines an operator in terms of others."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def kernel_in_python(op: OpOverload) -> Callable[..., Any]:
    """Returns the Python kernel of a custom operator. Unlike the operator, the kernel can be traced into."""
    # The operator has one kernel, which serves every device.
    key = torch._C.DispatchKey.CPU
    return partial(torch.library.get_kernel(op, key).call_boxed, torch._C.DispatchKeySet(key))


def is_contiguous(tensor: torch.Tensor) -> bool:
    """Says whether a tensor is known to be contiguous, without adding a guard on symbolic sizes."""
    return bool(is_contiguous_or_false(tensor))


def check_sizes(condition: bool | torch.SymBool) -> None:
    """Checks a condition on sizes. If they depend on data, the check becomes part of the trace."""
    torch._check(condition)


def environment_of(size: torch.SymInt) -> ShapeEnv:
    assert size.node.shape_env is not None
    return size.node.shape_env


def guards_of(size: torch.SymInt) -> list[tuple[Any, FrameSummary | None]]:
    """Returns every guard in a size's ShapeEnv, each with the source line that caused it."""
    environment: Any = size.node.shape_env
    return [(environment.replace(guard.expr), _frame_of(guard.sloc)) for guard in environment.guards]


def _frame_of(location: Any) -> FrameSummary | None:
    """Returns the stack frame of a location that a ShapeEnv recorded, unless it recorded only text."""
    return location.framework_loc if isinstance(location.framework_loc, FrameSummary) else None


def stored_guard_function(program: ExportedProgram, inputs: Sequence[Any]) -> Callable[..., Any] | None:
    """Returns PyTorch's function that checks flat inputs, like these, against a program's stored guards.

    Only a program from `torch.export.load` has such guards, which are Python source.
    """
    from torch.export import _unlift, exported_program

    if not program._guards_code or exported_program._convert_guards_to_code(program.graph_module):
        return None
    args, kwargs = program.call_spec.in_spec.unflatten(inputs)
    signature: Any = program.module_call_graph[0].signature
    named = dict(zip(signature.forward_arg_names or (), args, strict=False)) | kwargs
    paths = [path for path, _ in tree_leaves_with_path(named)]
    code = _unlift._force_ep_signature_match(program._guards_code, paths)
    code = _unlift._force_gm_signature_match(code, SimpleNamespace(parameters=named))
    return _unlift._convert_guards_code_to_fn(code, paths)


def has_named_dim(size: torch.SymInt) -> bool:
    """Says whether a size was declared by `Dim(name)`. A program from `torch.export.load` does not know."""
    environment = environment_of(size)
    symbols = size.node.expr.free_symbols
    sources = (source for symbol in symbols for source in environment.var_to_sources.get(symbol, ()))
    return any(source.name in environment.source_name_to_debug_name for source in sources)


def line_that_fixed(size: torch.SymInt) -> FrameSummary | None:
    """Returns the line at which tracing replaced a dynamic size by its value in the example."""
    environment: Any = size.node.shape_env
    location = environment.replacements_slocs.get(size.node._expr)
    return _frame_of(location) if location else None


def as_python(formula: sympy.Basic) -> str:
    return str(PythonPrinter().doprint(formula))


def as_function(formula: sympy.Basic, symbols: Sequence[sympy.Symbol]) -> Callable[..., Any]:
    """Compiles a formula of sizes to Python, which is a hundred times faster than substituting in it."""
    return sympy.lambdify(symbols, formula, [dict(SYMPY_INTERP)], PythonPrinter(), dummify=True)


def assuming_nothing_of_sizes() -> Any:
    """Returns a context in which operators compute shapes that hold for all sizes, and add no guards."""
    return shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def dims_of_inputs(module: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> list[dict[int, Any]]:
    """Returns, for each flattened input in order, the entries of `dynamic_shapes` by axis."""
    dims_by_input: list[dict[int, Any]] = []

    def collect(_path: Any, _value: Any, dims: Any) -> None:
        if isinstance(dims, dict):
            dims_by_input.append(dims)
        elif isinstance(dims, list | tuple):
            dims_by_input.append(dict(enumerate(dims)))
        else:
            dims_by_input.append({})

    if not dynamic_shapes:
        return []
    try:
        normalized = _normalize_dynamic_shapes(dynamic_shapes, module, args, kwargs)
        values, dims = _combine_args_for_tracing(module, args, kwargs, normalized)
        if not isinstance(dims, dict):
            values = type(dims)(values.values())
        _tree_map_with_path(collect, values, dims, tree_name="inputs")
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(
            "dynamic_shapes must have one entry for each argument of forward, nested as that argument is, "
            'as in ({0: Dim("n", max=8)}, None). A *args parameter is one argument, and takes a tuple'
        ) from error
    return dims_by_input


def fake_mode_of(values: Iterable[Any]) -> FakeTensorMode:
    """Returns the mode of the fake tensors among `values`, or else a new mode."""
    return detect_fake_mode(list(values)) or FakeTensorMode()


def fake_like(tensor: Any, base: torch.Tensor | None, offset: int | torch.SymInt) -> torch.Tensor:
    """Returns a fake tensor with another's dtype, shape and strides, in new storage or in that of `base`."""
    mode = tensor.fake_mode
    shape = tensor.shape
    strides = tensor.stride()
    with in_kernel_invocation_manager(mode), mode.shape_env.suppress_guards():
        if base is None and offset == 0:
            meta = torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")
        else:
            meta = torch.empty(0, dtype=tensor.dtype, device="meta")
            meta.set_((meta if base is None else base).untyped_storage(), offset, shape, strides)
    return FakeTensor(mode, meta, tensor.device)


@contextmanager
def computing_shapes(mode: FakeTensorMode) -> Iterator[None]:
    """Makes operators return fake tensors inside the block, also for symbolic sizes."""
    # ExecuTorch's passes leave unbacked symbols pending, which would make a trace inside the block fail.
    pending = mode.shape_env.pending_fresh_unbacked_symbols if mode.shape_env else []
    earlier = list(pending)
    pending.clear()
    try:
        with mode, enable_python_dispatcher(), torch.no_grad():
            yield
    finally:
        pending[:0] = earlier


def portable_decompositions() -> Any:
    """Returns a context in which composites such as `lstm` avoid MKL-DNN, which no runtime has."""
    from torch.export._trace import _ignore_backend_decomps

    return _ignore_backend_decomps()


def reference_decompositions() -> Mapping[Any, Callable[..., Any]]:
    """Returns PyTorch's decompositions, even of core operators. Some yield prims, which no runtime has."""
    return decomposition_table


def functionalized(function: Callable[..., Any]) -> Callable[..., Any]:
    return dispatch_functionalize(function, FunctionalTensorMode())


def forget_traced_calls(argument_type: type) -> None:
    """Drops the calls with such an argument from the global FakeTensor cache, which would keep it alive."""
    for call in list(FakeTensorMode.cache):
        if any(isinstance(part, argument_type) for part in call.key):
            del FakeTensorMode.cache[call]
