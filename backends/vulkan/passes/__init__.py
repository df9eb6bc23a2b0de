"""Everything that happens to a typed graph between the rules and the validator, in order."""

from collections.abc import Callable
from dataclasses import dataclass

from ptekit.backends.vulkan.economies.attention import attend_by_head
from ptekit.backends.vulkan.economies.branches import merge_branches
from ptekit.backends.vulkan.economies.channels import fold_channel_orders
from ptekit.backends.vulkan.economies.detours import cancel_detours
from ptekit.backends.vulkan.economies.narrowing import compute_only_what_is_read
from ptekit.backends.vulkan.economies.norms import fold_norms_forwards
from ptekit.backends.vulkan.ir import Graph
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.passes.decoder import join_cache_calls, join_projections
from ptekit.backends.vulkan.passes.fold import fold_arithmetic
from ptekit.backends.vulkan.passes.heads import split_after_permuting
from ptekit.backends.vulkan.passes.layout import choose_layouts
from ptekit.backends.vulkan.passes.masks import keep_masks_in_textures
from ptekit.backends.vulkan.passes.memory import plan_memory
from ptekit.backends.vulkan.passes.precision import use_half_precision
from ptekit.backends.vulkan.passes.schedule import order_calls
from ptekit.backends.vulkan.passes.split import split_to_fit
from ptekit.backends.vulkan.passes.steady import avoid_unsteady_int4
from ptekit.backends.vulkan.target import Quirk, Target
from ptekit.backends.vulkan.tuning.following import follow_tuning


@dataclass(frozen=True)
class Pass:
    # Of the dump that shows its outcome.
    name: str
    # Changes the graph in place. It computes the same afterwards, apart from rounding.
    run: Callable[[Graph, Target], None]
    is_wanted: Callable[[VulkanOptions], bool] = lambda _: True


# These change only what has fixed sizes, and only where that lowers its price.
ECONOMIES = (
    Pass("norms", fold_norms_forwards, lambda options: not options.force_fp16),
    Pass("channels", fold_channel_orders),
    Pass("branches", merge_branches),
    Pass("narrowed", compute_only_what_is_read),
    Pass("detours", cancel_detours),
    Pass("by-head", attend_by_head),
    Pass("detours-again", cancel_detours),
)
PASSES = (
    Pass("folded", fold_arithmetic),
    *ECONOMIES,
    Pass("heads", split_after_permuting),
    Pass("projections", join_projections),
    Pass("tuned", follow_tuning, lambda options: options.tuning is not None),
    Pass("masks", keep_masks_in_textures),
    Pass("precision", use_half_precision, lambda options: options.force_fp16),
    Pass("steady", avoid_unsteady_int4, lambda options: Quirk.UNSTEADY_PRODUCTS in options.target.quirks),
    Pass("split", split_to_fit),
    Pass("layouts", choose_layouts),
    Pass("caches", join_cache_calls, lambda options: not options.skip_memory_planning),
    Pass("order", order_calls, lambda options: not options.skip_memory_planning),
    Pass("layouts-and-memory", plan_memory, lambda options: not options.skip_memory_planning),
)
