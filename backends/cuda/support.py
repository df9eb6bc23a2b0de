"""Whether Inductor can compile a call without a kernel that the runtime lacks.

Common operators are known to. Any other is put through Inductor alone, up to its host code.
"""

import json
from collections.abc import Mapping

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ptekit.backends.cuda import inductor, symbols
from ptekit.backends.cuda.attention import MATRIX_DTYPES, reason_for_math
from ptekit.backends.cuda.cache import cached
from ptekit.backends.cuda.cached_attention import require_cached_attention
from ptekit.backends.cuda.computation import Computation
from ptekit.backends.cuda.implementations import ATTENTION, CONVOLUTIONS
from ptekit.backends.cuda.options import CudaOptions
from ptekit.backends.cuda.toolchain import require_toolchain
from ptekit.exir_ext.decoder_operators import DEFINITIONS, attend
from ptekit.exir_ext.encodings.operators import dequantize, round_to_grid
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input, is_getitem
from ptekit.exir_ext.graph.sizes import size_of
from ptekit.exir_ext.torch_internals import is_contiguous
from ptekit.exir_ext.verdict import Refusal, Verdict, require

# The runtime's tensors have no others.
_DTYPES = (
    *MATRIX_DTYPES,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
)
_PRODUCTS = frozenset({"linear", "mm", "addmm", "bmm", "baddbmm", "matmul"})
KNOWN_OPERATORS = frozenset(
    {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as"}
    | {
        "permute",
        "transpose",
        "t",
        "slice",
        "select",
        "split",
        "split_with_sizes",
        "chunk",
        "unbind",
        "alias",
    }
    | {
        "detach",
        "clone",
        "contiguous",
        "copy",
        "to",
        "_to_copy",
        "type_as",
        "lift_fresh_copy",
        "cat",
        "stack",
    }
    | {"add", "sub", "rsub", "mul", "div", "neg", "abs", "pow", "sqrt", "rsqrt", "exp", "log", "sin", "cos"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "__and__", "__or__", "logical_not", "bitwise_not", "masked_fill"}
    | {"relu", "gelu", "silu", "sigmoid", "tanh", "hardtanh", "hardswish", "hardsigmoid", "clamp", "where"}
    | {"sum", "mean", "amax", "softmax", "_softmax", "layer_norm", "native_layer_norm", "rms_norm"}
    | {"batch_norm", "_native_batch_norm_legit_no_training", "embedding", "gather", "index_select"}
    | {"arange", "full", "zeros", "ones", "new_ones", "new_zeros", "scalar_tensor", "constant_pad_nd"}
)
_SIZE_CHECKS = (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)
_TF32 = "TF32 keeps 10 bits of each operand's mantissa"


def verdict(node: Node, constants: Mapping[Node, torch.Tensor], options: CudaOptions) -> Verdict:
    require_toolchain()
    tensors = [tensor for each in (node, *node.all_input_nodes) for tensor in programs.tensors_of(each)]
    if any(tensor.dtype == torch.bfloat16 for tensor in tensors):
        options.require_ampere("bfloat16")
    try:
        for tensor in tensors:
            require(tensor.dtype in _DTYPES, f"the CUDA runtime has no {tensor.dtype} tensors")
            for size in tensor.shape:
                size_of(size)
        notes = _check(node, tensors, options)
    except Refusal as refusal:
        return Verdict(False, str(refusal))
    is_rounded = options.tf32 and _multiplies_matrices(node) and tensors[0].dtype == torch.float32
    return Verdict(True, "Inductor compiles it", (_TF32,) if is_rounded else (), notes)


def _check(node: Node, tensors: list[torch.Tensor], options: CudaOptions) -> tuple[str, ...]:
    """Raises a Refusal, or returns what the report should mention."""
    op = aten_op(node)
    if not isinstance(op, OpOverload) or op is aten.sym_size.int or op in _SIZE_CHECKS:
        is_size = isinstance(node.meta.get("val"), int | torch.SymInt | torch.SymBool | torch.SymFloat | None)
        require(is_size, "it is no PyTorch operator")
        return ()
    if op is attend:
        require_cached_attention(node, options)
    if op in (dequantize, round_to_grid, *DEFINITIONS):
        return ()
    require(op.namespace == "aten", "Inductor would call a custom operator through libtorch")
    if op in (aten._local_scalar_dense.default, aten.item.default):
        require(
            isinstance(node.meta["val"], torch.SymInt),
            "Inductor passes a number read from a tensor as an integer",
        )
        return ()
    require(programs.tensors_of(node) or op is aten._assert_async.msg, "it yields no tensor")
    if op is aten.as_strided.default:
        source = first_input(node).meta["val"]
        require(is_contiguous(source) and source.storage_offset() == 0, "it reads the storage of a view")
    name = op.overloadpacket.__name__
    require(op in CONVOLUTIONS or not name.startswith("conv"), "only its general form, convolution, is taken")

    is_empty = any(statically_known_true(tensor.numel() == 0) for tensor in tensors)
    if op is ATTENTION or op in CONVOLUTIONS or name in _PRODUCTS:
        dtype = tensors[0].dtype
        require(
            dtype in MATRIX_DTYPES, f"the runtime has no cuBLAS, and Inductor no Triton kernel for {dtype}"
        )
        is_known = not is_empty and not arguments(node).get("dropout_p")
    else:
        is_known = (
            name in KNOWN_OPERATORS and op is not aten.view.dtype and not arguments(node).get("training")
        )
    notes = () if is_known else fallback_notes(node, options)
    if op is ATTENTION and (reason := reason_for_math(node, options)):
        return (*notes, f"decomposed by the math route: {reason}")
    return notes


def fallback_notes(node: Node, options: CudaOptions) -> tuple[str, ...]:
    """Tries a call alone. Raises a Refusal unless the runtime has all that it calls."""
    reads = [
        read for read in node.all_input_nodes if isinstance(read.meta.get("val"), torch.Tensor | torch.SymInt)
    ]
    require(reads == node.all_input_nodes, "it takes a number that is computed at run time, and is no size")
    items = [user for user in node.users if is_getitem(user)]
    alone = Computation([node, *items], reads, items or [node][: len(programs.tensors_of(node))])

    def attempt() -> bytes:
        try:
            return json.dumps(sorted(inductor.runtime_calls(alone, options, options.targets[0]))).encode()
        except Refusal as refusal:
            return json.dumps(str(refusal)).encode()

    calls = json.loads(
        cached("trial", (alone.fingerprint(), options.targets[0], options.triton_kernel_mode), attempt)
    )
    if isinstance(calls, str):
        raise Refusal(calls)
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


def _multiplies_matrices(node: Node) -> bool:
    op = aten_op(node)
    names = (*_PRODUCTS, "einsum", "tensordot", "bilinear", "addbmm", "lstm", "gru", "rnn_tanh", "rnn_relu")
    return op in (ATTENTION, attend, *CONVOLUTIONS) or getattr(op, "__name__", "").partition(".")[0] in names
