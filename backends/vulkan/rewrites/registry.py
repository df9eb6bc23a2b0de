"""The stages in which rules run, and the order of the rules in a stage."""

from collections import defaultdict
from collections.abc import Callable
from enum import Enum
from typing import TypeVar

from ptekit.backends.vulkan.rewrites.rule import Rule

RuleType = TypeVar("RuleType", bound=type[Rule])
# Rules that share one walk over the graph. Each call is offered to them in turn, until one rewrites it.
Sweep = list[type[Rule]]


class Stage(Enum):
    """A group of rules that runs as one pass. The value names its dump, and `PASSES` says when it runs."""

    FOLD_INTO_PRODUCERS = "fold-into-producers"
    FOLD_INTO_USERS = "fold-into-users"
    FOLD_CHANNEL_ORDER = "fold-channel-order"
    MERGE_BRANCHES = "merge-branches"
    HOIST_SLICES = "hoist-slices"
    CANCEL_VIEWS = "cancel-views"
    PER_HEAD_ATTENTION = "per-head-attention"
    MERGE_HEAD_SPLITS = "merge-head-splits"
    FUSE_PROJECTIONS = "fuse-projections"
    TUNED_VARIANTS = "tuned-variants"
    TARGET_VARIANTS = "target-variants"
    MATMUL_WORKAROUNDS = "matmul-workarounds"
    FUSE_KV_CACHE = "fuse-kv-cache"


_SWEEPS: dict[Stage, dict[int, Sweep]] = defaultdict(dict)


def register(stage: Stage, *, order: int) -> Callable[[RuleType], RuleType]:
    """Returns a class decorator that adds a rule to a stage.

    A rule with a lower `order` sees the whole graph first. Rules with the same `order` share one sweep, in
    which they are sorted by the name of their module and then by their place in it.
    """

    def add(rule: RuleType) -> RuleType:
        sweep = _SWEEPS[stage].setdefault(order, [])
        sweep.append(rule)
        sweep.sort(key=lambda member: member.__module__)
        return rule

    return add


def sweeps_of(stage: Stage) -> list[Sweep]:
    """Returns the stage's sweeps in order. Importing the package `rules` registers the rules."""
    return [sweep for _, sweep in sorted(_SWEEPS[stage].items())]
