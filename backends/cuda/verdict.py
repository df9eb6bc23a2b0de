"""Decides whether Inductor can compile a call without a kernel that the runtime lacks.

Common operators are known to compile. Any other call gets a trial: Inductor generates host code for it alone.
"""

import json
from collections.abc import Mapping

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from ptekit.backends.cuda.compiling import symbols
from ptekit.backends.cuda.compiling.cache import cached
from ptekit.backends.cuda.compiling.toolchain import require_toolchain
from ptekit.backends.cuda.computation import Computation
from ptekit.backends.cuda.inductor.codegen import trial_runtime_calls
from ptekit.backends.cuda.operators.attention import MATMUL_DTYPES, reason_for_math
from ptekit.backends.cuda.operators.cached_attention import require_cached_attention
from ptekit.backends.cuda.operators.convolution import CONVOLUTIONS
from ptekit.backends.cuda.operators.implementations import ATTENTION
from ptekit.backends.cuda.operators.top_k import is_short_top_k
from ptekit.backends.cuda.options import CudaOptions
from ptekit.exir_ext.decoder_operators import DEFINITIONS, attend, attend_ring, expert_linear
from ptekit.exir_ext.encodings.operators import dequantize, round_to_grid
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input, is_getitem
from ptekit.exir_ext.graph.sizes import size_of
from ptekit.exir_ext.torch_internals import is_contiguous
from ptekit.exir_ext.verdict import Refusal, Verdict, require

# The runtime's tensors have no other dtypes.
_RUNTIME_DTYPES = (
    *MATMUL_DTYPES,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
)
_MATMULS = frozenset({"linear", "mm", "addmm", "bmm", "baddbmm", "matmul"})
_DECOMPOSED_TO_MATMULS = frozenset(
    {"einsum", "tensordot", "bilinear", "addbmm", "lstm", "gru", "rnn_tanh", "rnn_relu"}
)
# These operators need no trial.
KNOWN_OPERATORS = frozenset(
    {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as"}
    | {"permute", "transpose", "t", "slice", "select", "split", "split_with_sizes", "chunk", "unbind"}
    | {"alias", "detach", "clone", "contiguous", "copy", "to", "_to_copy", "type_as", "lift_fresh_copy"}
    | {"add", "sub", "rsub", "mul", "div", "neg", "abs", "pow", "sqrt", "rsqrt", "exp", "log", "sin", "cos"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "__and__", "__or__", "logical_not", "bitwise_not", "masked_fill"}
    | {"relu", "gelu", "silu", "sigmoid", "tanh", "hardtanh", "hardswish", "hardsigmoid", "clamp", "where"}
    | {"sum", "mean", "amax", "softmax", "_softmax", "layer_norm", "native_layer_norm", "rms_norm"}
    | {"batch_norm", "_native_batch_norm_legit_no_training"}
    | {"embedding", "gather", "index_select", "cat", "stack"}
    | {"arange", "full", "zeros", "ones", "new_ones", "new_zeros", "scalar_tensor", "constant_pad_nd"}
)
_SIZE_OPERATORS = (aten.sym_size.int, aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)
_TF32_APPROXIMATION = "TF32 keeps 10 bits of each operand's mantissa"


def verdict(node: Node, constants: Mapping[Node, torch.Tensor], options: CudaOptions) -> Verdict:
    require_toolchain()
    tensors = programs.tensors_around(node)
    if any(tensor.dtype == torch.bfloat16 for tensor in tensors):
        options.require_ampere("bfloat16")
    try:
        sizes = [size for tensor in tensors for size in tensor.shape]
        require(not has_free_unbacked_symbols(sizes), "a size depends on the values in a tensor")
        for tensor in tensors:
            require(tensor.dtype in _RUNTIME_DTYPES, f"the CUDA runtime has no {tensor.dtype} tensors")
            for size in tensor.shape:
                # This refuses a size for which memory cannot be planned.
                size_of(size)
        notes = _check_operator(node, tensors, options)
    except Refusal as refusal:
        return Verdict(False, str(refusal))
    uses_tf32 = options.tf32 and _has_matmul(node) and tensors[0].dtype == torch.float32
    approximations = (_TF32_APPROXIMATION,) if uses_tf32 else ()
    return Verdict(True, "Inductor compiles it", approximations, notes)


def _check_operator(node: Node, tensors: list[torch.Tensor], options: CudaOptions) -> tuple[str, ...]:
    """Raises a Refusal if the call cannot be compiled, or else returns notes for the report."""
    op = aten_op(node)
    if not isinstance(op, OpOverload) or op in _SIZE_OPERATORS:
        is_size = isinstance(node.meta.get("val"), int | torch.SymInt | torch.SymBool | torch.SymFloat | None)
        require(is_size, "it is no PyTorch operator")
        return ()
    if op in (attend, attend_ring):
        require_cached_attention(node, options)
    if op in (dequantize, round_to_grid, *DEFINITIONS) or is_short_top_k(node):
        return ()
    require(op.namespace == "aten", "Inductor would call a custom operator through libtorch")
    if op in (aten._local_scalar_dense.default, aten.item.default):
        is_integer = isinstance(node.meta["val"], torch.SymInt)
        require(is_integer, "Inductor passes a number read from a tensor as an integer")
        return ()
    require(programs.tensors_of(node) or op is aten._assert_async.msg, "it yields no tensor")
    if op is aten.as_strided.default:
        source = first_input(node).meta["val"]
        require(is_contiguous(source) and source.storage_offset() == 0, "it reads the storage of a view")
    name = op.overloadpacket.__name__
    require(op in CONVOLUTIONS or not name.startswith("conv"), "only its general form, convolution, is taken")

    if op is ATTENTION or op in CONVOLUTIONS or name in _MATMULS:
        dtype = tensors[0].dtype
        require(
            dtype in MATMUL_DTYPES, f"the runtime has no cuBLAS, and Inductor no Triton kernel for {dtype}"
        )
        is_empty = any(statically_known_true(tensor.numel() == 0) for tensor in tensors)
        needs_trial = is_empty or arguments(node).get("dropout_p")
    else:
        needs_trial = name not in KNOWN_OPERATORS or op is aten.view.dtype or arguments(node).get("training")
    notes = _check_by_trial(node, options) if needs_trial else ()
    if op is ATTENTION and (reason := reason_for_math(node, options)):
        return (*notes, f"decomposed by the math route: {reason}")
    return notes


def _check_by_trial(node: Node, options: CudaOptions) -> tuple[str, ...]:
    """Raises a Refusal unless the runtime has all that the call needs. Returns a note for each fallback."""
    calls = _trial_calls(_computation_of_call(node), options)
    for call in calls:
        require("proxy_executor" not in call, "Inductor has no kernel for it, and would call libtorch")
        require(call in symbols.provided(), f"Inductor would call {call}, which the runtime lacks")
        require(
            options.targets[0].has_runtime_kernels or not symbols.is_kernel(call),
            f"Inductor would call {call}, which the runtime has only from sm_80 on",
        )
    return tuple(
        f"uses the runtime's {call}, which cannot be simulated" for call in filter(symbols.is_kernel, calls)
    )


def _computation_of_call(node: Node) -> Computation:
    inputs = node.all_input_nodes
    require(
        all(isinstance(operand.meta.get("val"), torch.Tensor | torch.SymInt) for operand in inputs),
        "it takes a number that is computed at run time, and is no size",
    )
    getitems = [user for user in node.users if is_getitem(user)]
    if getitems:
        return Computation(calls=[node, *getitems], inputs=inputs, results=getitems)
    return Computation(calls=[node], inputs=inputs, results=[node] if programs.tensors_of(node) else [])


def _trial_calls(computation: Computation, options: CudaOptions) -> list[str]:
    """Returns the runtime's functions that a computation would call. A refusal is cached too."""
    oldest = options.targets[0]

    def run_trial() -> bytes:
        try:
            return json.dumps(sorted(trial_runtime_calls(computation, options, oldest))).encode()
        except Refusal as refusal:
            return json.dumps(str(refusal)).encode()

    key = (computation.fingerprint(), oldest, options.triton_kernel_mode)
    outcome = json.loads(cached("trial", key, run_trial))
    if isinstance(outcome, str):
        raise Refusal(outcome)
    return outcome


def _has_matmul(node: Node) -> bool:
    op = aten_op(node)
    name, _, _overload = getattr(op, "__name__", "").partition(".")
    is_own = op in (attend, attend_ring, expert_linear)
    return is_own or op in (ATTENTION, *CONVOLUTIONS) or name in _MATMULS | _DECOMPOSED_TO_MATMULS
