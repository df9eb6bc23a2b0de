"""The positions of RoBERTa and its kin, which count the tokens that are not padding."""

from typing import Any

from torch import Tensor, nn

from ptekit.frontend.patches import COUNTED_POSITIONS
from ptekit.frontend.tasks.decoders.recurrent.chunk import Chunk


def counts_positions(module: nn.Module) -> bool:
    """Says whether a module looks up positions that it counts itself, unless it is given `position_ids`."""
    table = getattr(module, "position_embeddings", None)
    return hasattr(module, COUNTED_POSITIONS.name) and isinstance(table, nn.Embedding)


def counted_positions(embeddings: Any, chunk: Chunk, input_ids: Tensor, padding_idx: int, *_: Any) -> Tensor:
    """Numbers the tokens from just after `padding_idx`, which padding gets. The state is the count so far."""
    is_counted = (input_ids != padding_idx).float()
    before = chunk.read_state(1, 1)
    chunk.write_state(before + is_counted.sum(1, keepdim=True))
    counts = before + (is_counted * chunk.masks.causal).sum(1)
    positions = (counts * is_counted + padding_idx).long()
    # The clamp proves the lookup in range, so the file need not check it on the CPU.
    return positions.clamp(0, embeddings.position_embeddings.num_embeddings - 1)
