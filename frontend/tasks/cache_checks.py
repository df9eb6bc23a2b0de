"""Compares a cached decoder with the model itself, over the whole context.

To run a large model over a long context would take longer than the export. So it is run with no cache for
as many tokens as a budget allows, and beyond those with transformers' own cache, which is filled by
repeating its first rows. The decoder's cache is filled in the same way, so a late token costs one call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.graph.axes import InputAxes
from ptekit.exir_ext.graph.evaluation import evaluate
from ptekit.exir_ext.torch_internals import ValueRanges
from ptekit.exir_ext.verdict import Refusal
from ptekit.frontend.hubs import library_of
from ptekit.frontend.tasks.prepared import Script, dynamic_lengths, first_difference
from ptekit.frontend.tracing.modules import trace_call

Method = Callable[..., torch.Tensor]
# Takes transformers' cache and the inputs of a decoder's call, and gives the model's own logits.
CachedModel = Callable[..., torch.Tensor]

# The rows that are repeated. Their count shares no factor with a usual window or block.
_FIRST_ROWS = 3


@torch.no_grad()
def traced_decoder(
    decoder: Any,
    script: Script,
    lengths: Mapping[int, int],
    check_more: Callable[[Method], None] | None = None,
) -> ExportedProgram:
    """Traces the script's first call, and refuses a trace that leaves the reference in any of them."""
    announce("tracing the model")
    example = script.calls[0][1]
    program = trace_call(decoder, "forward", (example, {}), dynamic_lengths(example, lengths))
    # Tracing records each range as starting at 2, and a decoder must take a single token.
    ranges = program.range_constraints
    ranges |= {symbol: ValueRanges(1, ranges[symbol].upper) for symbol in InputAxes(program).homes}

    def method(*inputs: torch.Tensor) -> torch.Tensor:
        return evaluate(program, inputs)[0]

    check_cached(method, script)
    if check_more:
        check_more(method)
    for name, cache in decoder.named_buffers(recurse=False):
        if name.startswith(("keys_", "values_")):
            cache.zero_()
    return program


def check_cached(method: Method, script: Script) -> None:
    announce("comparing the cached model with the model itself")
    if difference := first_difference(method, script):
        raise Refusal(f"with a cache, its logits are {difference}")


@torch.no_grad()
def check_late_positions(
    method: Method,
    caches: Sequence[torch.Tensor],
    own: "OwnCache",
    call_at: Callable[[int], tuple[torch.Tensor, ...]],
    context: int,
) -> None:
    """`caches` are the method's, positions first. `call_at` gives the inputs for a token at a position."""
    check_cached(method, Script(own, [("decoding", call_at(position)) for position in range(_FIRST_ROWS)]))
    for position in sorted({context // 4, context // 2, context - 1} - set(range(_FIRST_ROWS))):
        rows = torch.arange(position) % _FIRST_ROWS
        own.keep_rows(rows)
        for cache in caches:
            cache[:position] = cache[rows]
        if difference := first_difference(method, Script(own, [("decoding", call_at(position))])):
            raise Refusal(
                f"with a cache, its logits are {difference} at position {position}: something in it changes "
                "with the position or the length. A shorter context may avoid that"
            )


class OwnCache(torch.nn.Module):
    """Takes a decoder's calls in order, and runs the model with transformers' own cache."""

    def __init__(self, run: CachedModel, has_encoder: bool = False) -> None:
        super().__init__()
        transformers = library_of("hf")
        self._run = run
        # With no config, it keeps every row even for a layer with a sliding window.
        self._rows = transformers.DynamicCache()
        self._cache = self._rows
        if has_encoder:
            self._cache = transformers.EncoderDecoderCache(self._rows, transformers.DynamicCache())

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self._run(self._cache, *inputs)

    def keep_rows(self, rows: torch.Tensor) -> None:
        for layer in self._rows.layers:
            if layer.get_seq_length():
                layer.keys = layer.keys.index_select(-2, rows)
                layer.values = layer.values.index_select(-2, rows)
