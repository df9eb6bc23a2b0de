"""The measure of a decoder of text: how far its distribution of the next token is from the model's."""

from typing import Any

import torch

from ptekit.frontend.execution.measures import Measure, count_rows
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.base.task import Incomparable

# Each position costs a call of the file, so no more than this many are measured in one text.
MOST_POSITIONS = 32


def shared_tokens(tokenizer: Any, session: Session) -> torch.Tensor:
    """Returns the prompt's tokens, on which the model's own tokenizer and the file's must agree."""
    tokens = tokenizer.encode(session.prompt, split_special_tokens=True)
    if tokens != session.vocabulary.encode(session.prompt):
        raise Incomparable("the file's tokenizer gives other tokens than the model's")
    return torch.tensor([tokens])


def kl_divergence(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """Returns KL(expected || actual) in nats, as the mean over rows of logits."""
    reference = expected.double().log_softmax(-1)
    terms = reference.exp() * (reference - actual.double().log_softmax(-1))
    # A token that the model rules out adds nothing.
    return float(terms.where(reference.isfinite(), 0).sum(-1).mean())


KL_DIVERGENCE = Measure("KL divergence", kl_divergence, count_rows)
