"""Reports how far the checks of a decoder have come, since they take minutes for a large model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ptekit.exir_ext.channels import advance
from ptekit.frontend.tasks.base.prepared import Forward

# To read the weights for a call takes about as long as to multiply them by so many tokens.
_COST_OF_A_CALL = 32


@contextmanager
def reporting_progress(forward: Forward, planned_lengths: Sequence[int]) -> Iterator[Forward]:
    """Yields `forward`, made to report before each call what share of the planned calls is done.

    `planned_lengths` has the number of tokens in each. Calls beyond the plan leave the share at 1.
    """
    total = sum(length + _COST_OF_A_CALL for length in planned_lengths)
    done = 0

    def counted(tokens: torch.Tensor, position: torch.Tensor) -> Any:
        nonlocal done
        advance(min(done / total, 1.0))
        done += tokens.shape[1] + _COST_OF_A_CALL
        return forward(tokens, position)

    try:
        yield counted
    finally:
        advance(None)
