from typing import Any

import torch
from torch.fx import Node

from ptekit.exir_ext.decoder_operators import attend, write_rows
from ptekit.exir_ext.graph.editor import PINNED, Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, result_index
from ptekit.exir_ext.torch_internals import UNWRAPPED, is_erased
from ptekit.exir_ext.transforms.positions import position_tensor
from ptekit.exir_ext.transforms.transform import Transform

# Each with the caches that it writes to, and the rows that go into them.
_WRITES = {
    "llama.sdpa_with_kv_cache.default": {"key_cache": "key", "value_cache": "value"},
    "llama.update_cache.default": {"cache": "value"},
    "llama.custom_sdpa.default": {},
}


@Transform
def adopt_llama_caches(editor: Editor) -> None:
    """ExecuTorch's `llama` operators for a cache of one sequence become `write_rows` and `attend`."""
    for node in list(editor.graph.nodes) if editor.program.dialect != "EDGE" else ():
        name = str(node.args[0] if node.target in UNWRAPPED else aten_op(node))
        if name in _WRITES and not is_erased(node) and PINNED not in node.meta:
            _adopt(editor, node, _WRITES[name])


def _adopt(editor: Editor, node: Node, writes: dict[str, str]) -> None:
    args: dict[str, Any] = dict(node.kwargs) if writes else arguments(node)
    if "_all_bases" in args:
        args |= {cache: args["_all_bases"][args[f"_{cache}_base_index"]] for cache in writes}
    query = args.get("query")
    rows = (query or args["value"]).meta["val"]
    is_of_views = any(name.endswith(("_size", "_slice_dim")) for name in args)
    if is_of_views or args.get("drpout_p") or rows.dim() != 4 or str(rows.shape[0]) != "1":
        return
    if isinstance(start := args["start_pos"], int):
        position: Node | None = editor.add_constant(torch.tensor([start]), f"{node.name}_position")
    elif not (position := position_tensor(editor, node, start)):
        return
    for cache, source in writes.items():
        args[cache] = editor.call(node, write_rows, args[cache], args[source], position)
    # `update_cache` gives nothing of use.
    results: list[Any] = [
        query and _attention(editor, node, args, position),
        *(args[cache] for cache in writes),
    ]
    for old, new in (
        [(user, results[result_index(user)]) for user in node.users] if writes else [(node, results[0])]
    ):
        old.replace_all_uses_with(new)
        editor.graph.erase_node(old)
    if writes:
        editor.erase(node)


def _attention(editor: Editor, node: Node, args: dict[str, Any], position: Node | None) -> Node:
    query, caches = args["query"], [args.get(f"{name}_cache") or args[name] for name in ("key", "value")]
    _, count, _, size = query.meta["val"].shape
    scale = args.get("scale") or size**-0.5
    if (mask := args.get("attn_mask")) is None:
        count = count if isinstance(count, int) else editor.call(node, aten.sym_size.int, query, 1)
        settings = bool(args.get("is_causal")), scale, 0, 0.0, None
        return editor.call(node, attend, query, *caches, position, count, *settings)
    heads_first = (editor.call(node, aten.transpose.int, x, 1, 2) for x in (query, *caches))
    mixed = editor.call(
        node, aten.scaled_dot_product_attention.default, *heads_first, mask, scale=scale, enable_gqa=True
    )
    turned = editor.call(node, aten.transpose.int, mixed, 1, 2)
    return editor.call(node, aten.clone.default, turned, memory_format=torch.contiguous_format)
