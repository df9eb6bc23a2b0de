"""The passes that run on a typed graph between lowering and validation, in order."""

from collections.abc import Callable
from dataclasses import dataclass

from ptekit.backends.vulkan.ir import Graph
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.passes.layout import choose_layouts
from ptekit.backends.vulkan.passes.masks import keep_masks_in_textures
from ptekit.backends.vulkan.passes.memory import plan_memory
from ptekit.backends.vulkan.passes.precision import use_half_precision
from ptekit.backends.vulkan.passes.schedule import schedule_calls
from ptekit.backends.vulkan.passes.split import split_to_fit
from ptekit.backends.vulkan.rewrites import rules  # noqa: F401
from ptekit.backends.vulkan.rewrites.driver import apply_rules
from ptekit.backends.vulkan.rewrites.registry import Stage, sweeps_of
from ptekit.backends.vulkan.target import Quirk, Target


def _always(_: VulkanOptions) -> bool:
    return True


def _plans_memory(options: VulkanOptions) -> bool:
    return not options.skip_memory_planning


@dataclass(frozen=True)
class Pass:
    """One step of the pipeline."""

    # `--dump` shows the graph after the pass under this name.
    name: str
    # This changes the graph in place. The graph computes the same values afterwards, apart from rounding.
    run: Callable[[Graph, Target], None]
    is_wanted: Callable[[VulkanOptions], bool] = _always


def _rewrites(stage: Stage, is_wanted: Callable[[VulkanOptions], bool] = _always, suffix: str = "") -> Pass:
    """Returns the pass that applies the rules of a stage."""

    def run(graph: Graph, target: Target) -> None:
        apply_rules(sweeps_of(stage), graph, target)

    return Pass(stage.value + suffix, run, is_wanted)


# The rules of these stages change a graph only where that lowers its cost.
COST_GUIDED_PASSES = (
    _rewrites(Stage.FOLD_INTO_USERS, lambda options: not options.force_fp16),
    _rewrites(Stage.FOLD_CHANNEL_ORDER),
    _rewrites(Stage.MERGE_BRANCHES),
    _rewrites(Stage.HOIST_SLICES),
    _rewrites(Stage.CANCEL_VIEWS),
    _rewrites(Stage.PER_HEAD_ATTENTION),
    _rewrites(Stage.CANCEL_VIEWS, suffix="-again"),
)
PASSES = (
    _rewrites(Stage.FOLD_INTO_PRODUCERS),
    *COST_GUIDED_PASSES,
    _rewrites(Stage.MERGE_HEAD_SPLITS),
    _rewrites(Stage.FUSE_PROJECTIONS),
    _rewrites(Stage.TUNED_VARIANTS, lambda options: options.tuning is not None),
    _rewrites(Stage.TARGET_VARIANTS, lambda options: options.target.prefers_im2col),
    Pass("masks", keep_masks_in_textures),
    Pass("precision", use_half_precision, lambda options: options.force_fp16),
    _rewrites(Stage.MATMUL_WORKAROUNDS, lambda options: Quirk.UNSTEADY_PRODUCTS in options.target.quirks),
    Pass("split", split_to_fit),
    Pass("layouts", choose_layouts),
    _rewrites(Stage.FUSE_KV_CACHE, _plans_memory),
    Pass("schedule", schedule_calls, _plans_memory),
    Pass("layouts-and-memory", plan_memory, _plans_memory),
)
