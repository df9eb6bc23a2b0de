"""Rewrites ExecuTorch's custom `llama` operators as ptekit's operators for a KV cache."""

from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ptekit.exir_ext.decoder_operators import attend, write_rows
from ptekit.exir_ext.graph.editor import PINNED, Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, result_index
from ptekit.exir_ext.torch_internals import UNWRAPPED, is_erased
from ptekit.exir_ext.transforms.positions import position_tensor
from ptekit.exir_ext.transforms.transform import Transform

# For each operator, the arguments that are caches it writes to, each with the argument that holds the new
# rows.
_WRITES = {
    "llama.sdpa_with_kv_cache.default": {"key_cache": "key", "value_cache": "value"},
    "llama.update_cache.default": {"cache": "value"},
    "llama.custom_sdpa.default": {},
}
# The last arguments of `attend`: no sliding window, no cap on the scores, and no bias.
_PLAIN_ATTENTION = (0, 0.0, None)


@Transform
def adopt_llama_caches(editor: Editor) -> None:
    """Replaces ExecuTorch's `llama` operators on one sequence's KV cache by `write_rows` and `attend`."""
    if editor.program.dialect == "EDGE":
        return
    for node in list(editor.graph.nodes):
        name = str(node.args[0] if node.target in UNWRAPPED else aten_op(node))
        if name in _WRITES and not is_erased(node) and PINNED not in node.meta:
            _adopt(editor, node, _WRITES[name])


def _adopt(editor: Editor, node: Node, writes: dict[str, str]) -> None:
    # An operator that writes is inside `auto_functionalized`, which has its arguments as keywords.
    args: dict[str, Any] = dict(node.kwargs) if writes else arguments(node)
    if "_all_bases" in args:
        args |= {cache: args["_all_bases"][args[f"_{cache}_base_index"]] for cache in writes}
    query = args.get("query")
    rows = (query or args["value"]).meta["val"]
    writes_to_views = any(name.endswith(("_size", "_slice_dim")) for name in args)
    is_one_sequence = rows.dim() == 4 and str(rows.shape[0]) == "1"
    # ExecuTorch's schema spells the dropout this way.
    if writes_to_views or args.get("drpout_p") or not is_one_sequence:
        return
    position = _position(editor, node, args["start_pos"])
    if position is None:
        return
    for cache, source in writes.items():
        args[cache] = editor.call(node, write_rows, args[cache], args[source], position)
    # `update_cache` has no query, and nothing uses its own result.
    attention: Any = _attention(editor, node, args, position) if query else None
    if not writes:
        node.replace_all_uses_with(attention)
        editor.graph.erase_node(node)
        return
    results = [attention, *(args[cache] for cache in writes)]
    for item in list(node.users):
        item.replace_all_uses_with(results[result_index(item)])
        editor.graph.erase_node(item)
    editor.erase(node)


def _position(editor: Editor, node: Node, start: int | Node) -> Node | None:
    if isinstance(start, int):
        return editor.add_constant(torch.tensor([start]), f"{node.name}_position")
    return position_tensor(editor, node, start)


def _attention(editor: Editor, node: Node, args: dict[str, Any], position: Node) -> Node:
    call = partial(editor.call, node)
    query = args["query"]
    keys = args.get("key_cache") or args["key"]
    values = args.get("value_cache") or args["value"]
    _, count, _, head_size = query.meta["val"].shape
    scale = args.get("scale") or head_size**-0.5
    mask = args.get("attn_mask")
    if mask is None:
        if not isinstance(count, int):
            count = call(aten.sym_size.int, query, 1)
        is_causal = bool(args.get("is_causal"))
        return call(attend, query, keys, values, position, count, is_causal, scale, *_PLAIN_ATTENTION)
    heads_first = [call(aten.transpose.int, x, 1, 2) for x in (query, keys, values)]
    attended = call(
        aten.scaled_dot_product_attention.default, *heads_first, mask, scale=scale, enable_gqa=True
    )
    tokens_first = call(aten.transpose.int, attended, 1, 2)
    return call(aten.clone.default, tokens_first, memory_format=torch.contiguous_format)
