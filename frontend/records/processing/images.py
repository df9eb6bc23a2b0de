"""Further steps after a vision model: boxes that are already scored, and what only transformers defines."""

from dataclasses import dataclass, field

from ptekit.frontend.records.processing.step import Step


@dataclass(frozen=True)
class ScoredBoxes(Step, name="scored_boxes"):
    """Keeps the rows of the output `scores` that are above `threshold`.

    The same row of `classes` is a place in `labels`, as a float. That of `boxes` has the left, top, right and
    bottom edges in the input's pixels: scale each by the photo's side over the input's.
    """

    threshold: float = 0.5


@dataclass(frozen=True)
class ProcessorMethod(Step, name="processor_method"):
    """Does what this method of one of transformers' image processors does, since no other step can say it.

    It takes the outputs under their names, the photo's size as its target size, and these further arguments.
    """

    processor: str
    method: str
    arguments: dict[str, float] = field(default_factory=dict)
