"""Steps from the outputs of a text model's head to entities, an answer or a ranking."""

from collections.abc import Sequence
from dataclasses import dataclass

from ptekit.frontend.records.processing.step import Step


@dataclass(frozen=True)
class SelectClasses(Step, name="select_classes"):
    """Keeps these indices along the last axis of an output, in this order, and the same ones of `labels`."""

    indices: Sequence[int]
    output: str = "logits"


@dataclass(frozen=True)
class MergeEntities(Step, name="merge_entities"):
    """Joins the entities of a text that took several calls, in the order of their starts.

    If one starts within the last that was kept, only the longer of the two stays. If they are equally long,
    the one with the higher score stays.
    """


@dataclass(frozen=True)
class BestAnswer(Step, name="best_answer"):
    """Finds the answer in the passage, from the outputs `start_logits` and `end_logits` of each call.

    Each output gets a softmax over the passage's tokens and `classifier_token`, if there is one. A span of at
    most `max_tokens` of the passage's tokens scores the product of its start's and its end's probability.
    The best `candidates` spans of each call are widened to whole words. Those whose texts are equal but for
    case add up their scores, under the first of them. The answer has the largest sum.
    """

    classifier_token: int | None
    max_tokens: int = 15
    candidates: int = 12


@dataclass(frozen=True)
class Rank(Step, name="rank"):
    """Sorts the passages by their scores, the highest first. Each has had its own call, with the query."""
