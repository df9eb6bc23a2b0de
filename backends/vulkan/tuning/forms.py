"""Other ways to make a convolution, a product or attention. Each ends in the rule's layout."""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise

from ptekit.backends.vulkan.economies.editor import Draft
from ptekit.backends.vulkan.economies.layers import is_dense, picked
from ptekit.backends.vulkan.ir import Call, Layout, Operand
from ptekit.backends.vulkan.kernels.kernel import buffer_for_sums
from ptekit.backends.vulkan.kernels.matrix import ATTENTION, LINEAR
from ptekit.backends.vulkan.kernels.movement import CAT, COPY, VIEW
from ptekit.backends.vulkan.kernels.window import (
    CLAMPED_CONVOLUTION,
    CONVOLUTION,
    IM2COL_CONVOLUTION,
    LEAST_FOR_IM2COL,
    is_plain,
)
from ptekit.backends.vulkan.ops.arithmetic import add, multiply
from ptekit.backends.vulkan.ops.attention import batched_product
from ptekit.backends.vulkan.ops.movement import transpose, view
from ptekit.backends.vulkan.ops.reduction import softmax
from ptekit.backends.vulkan.target import Quirk
from ptekit.exir_ext.verdict import require

Form = Callable[[Draft, Call], Operand]
_UNIT = {"stride": [1, 1], "padding": [0, 0]}
_PRODUCTS = ("aten.mm.default", "aten.bmm.default")


def _by_im2col(draft: Draft, call: Call) -> Operand:
    """The runtime's fastest product, which it keeps for larger windows with many outputs."""
    weight, target = call.args["weight"], draft.target
    require(not (is_plain(**call.args) and weight.shape[0] >= LEAST_FOR_IM2COL), "the runtime chooses it")
    is_new_in_half = target.prefers_float16 and not is_plain(**call.args)
    require(not (is_new_in_half and Quirk.ALWAYS_IM2COL in target.quirks), "a Mali would sum in float16")
    args = (arg for name, arg in call.args.items() if name not in ("low", "high"))
    return _clamped(draft, call, draft.call(IM2COL_CONVOLUTION, *args))


def _direct(draft: Draft, call: Call) -> Operand:
    """In parts with too few outputs for im2col, each of whole texels."""
    outputs = call.args["weight"].shape[0]
    require(is_plain(**call.args) and outputs >= LEAST_FOR_IM2COL, "the runtime chooses it")
    count = math.ceil(outputs / (LEAST_FOR_IM2COL - 4))
    edges = [*range(0, outputs, 4 * math.ceil(outputs / count / 4)), outputs]
    weights = {"weight": draft.editor.own_weight(call), "bias": call.args["bias"]}
    parts = [
        draft.like(call, **{name: each and picked(each, 0, range(*ends)) for name, each in weights.items()})
        for ends in pairwise(edges)
    ]
    return draft.call(CAT, parts, 1)


def _as_product(draft: Draft, call: Call) -> Operand:
    """A 1x1 convolution is its weight times the matrix of channels by pixels."""
    x, weight, bias = (call.args[name] for name in ("x", "weight", "bias"))
    is_pointwise = weight.shape[2:] == (1, 1) and all(call.args[name] == _UNIT[name] for name in _UNIT)
    require(is_dense(call) and is_pointwise and weight.dtype == x.dtype, "it is no plain product")
    product = draft.call(
        "aten.mm.default",
        view(draft, weight, weight.shape[:2]),
        view(draft, x, (x.shape[1], math.prod(x.shape[2:]))),
    )
    biased = add(draft, product, view(draft, bias, (weight.shape[0], 1))) if bias else product
    return _in(
        Layout.CHANNELS, draft, view(draft, _clamped(draft, call, biased), call.tensor_results[0].shape)
    )


def _as_convolution(draft: Draft, call: Call) -> Operand:
    """Each row is a pixel."""
    x, weight, bias = call.args.values()
    require(not bias or bias.dtype == weight.dtype, "a convolution's bias has its weight's dtype")
    require(not draft.target.prefers_float16, "a Mali would sum in float16")
    rows, outputs = math.prod(x.shape[:-1]), weight.shape[0]
    image = view(
        draft,
        transpose(draft, view(draft, x, (rows, x.shape[-1]))),
        (1, x.shape[-1], x.shape[-2], rows // x.shape[-2]),
    )
    kernel = view(draft, draft.editor.own_weight(call), (*weight.shape, 1, 1))
    result = draft.call(IM2COL_CONVOLUTION, image, kernel, bias, *_UNIT.values(), [1, 1], False, [0, 0], 1)
    return view(
        draft,
        transpose(draft, _in(Layout.WIDTH, draft, view(draft, result, (outputs, rows)))),
        call.tensor_results[0].shape,
    )


def _on_buffers(draft: Draft, call: Call) -> Operand:
    _require_buffers(draft, result := draft.like(call))
    return _in(Layout.WIDTH, draft, draft.call(COPY, _in(Layout.BUFFER, draft, result), None))


def _as_products(draft: Draft, call: Call) -> Operand:
    query, key, value, bias, scale = call.args.values()
    require(not draft.target.prefers_float16, "the kernel keeps its scores in float32")
    scores = batched_product(draft, multiply(draft, query, scale), transpose(draft, key, -2, -1))
    if bias:
        scores = add(draft, scores, bias)
    else:
        scores = view(draft, scores, (math.prod(scores.bounds[:2]), *scores.shape[2:]))
    values = view(draft, value, (math.prod(value.shape[:2]), *value.shape[2:]))
    weights = view(draft, softmax(draft, scores, -1, None), (values.shape[0], *scores.shape[-2:]))
    return view(draft, draft.call("aten.bmm.default", weights, values), query.shape)


def _as_products_on_buffers(draft: Draft, call: Call) -> Operand:
    _require_buffers(draft, result := _as_products(draft, call))
    for each in draft.graph.calls:
        each.layout = Layout.BUFFER if each.name in (*_PRODUCTS, VIEW) else None
    return _in(Layout.WIDTH, draft, draft.call(COPY, result, None))


def _require_buffers(draft: Draft, result: Operand) -> None:
    require(buffer_for_sums(result) and not draft.target.prefers_float16, "a buffer would sum in float16")


def _clamped(draft: Draft, call: Call, x: Operand) -> Operand:
    is_clamped = call.name == CLAMPED_CONVOLUTION
    return draft.call("aten.clamp.default", x, call.args["low"], call.args["high"]) if is_clamped else x


def _in(layout: Layout, draft: Draft, x: Operand) -> Operand:
    for call in draft.graph.calls:
        call.layout = layout if x in call.results else call.layout
    return x


_OF_CONVOLUTIONS = {"im2col": _by_im2col, "direct": _direct, "product": _as_product}
# By kernel, and then by the names in `options.FORM_NAMES`. One that does not apply raises a Refusal.
FORMS: Mapping[str, Mapping[str, Form]] = {
    CONVOLUTION: _OF_CONVOLUTIONS,
    CLAMPED_CONVOLUTION: _OF_CONVOLUTIONS,
    LINEAR: {"convolution": _as_convolution, "buffers": _on_buffers},
    **{name: {"buffers": _on_buffers} for name in _PRODUCTS},
    ATTENTION: {"products": _as_products, "products on buffers": _as_products_on_buffers},
}
