"""Fuses the updates of a layer's KV cache with its attention, which saves two calls for each layer."""

from ptekit.backends.vulkan.ir import Call, Operand, Tensor
from ptekit.backends.vulkan.kernels.kv_cache import CAUSAL, READ_CACHE, UPDATE_AND_READ_CACHE, UPDATE_CACHE
from ptekit.backends.vulkan.rewrites.draft import Draft
from ptekit.backends.vulkan.rewrites.editor import Replacements
from ptekit.backends.vulkan.rewrites.registry import Stage, register
from ptekit.backends.vulkan.rewrites.rule import Rule
from ptekit.backends.vulkan.rewrites.support import Support
from ptekit.exir_ext.verdict import require


@register(Stage.FUSE_KV_CACHE, order=10)
class FuseCacheUpdates(Rule):
    """Replaces two cache updates and the attention that reads both caches with one call.

    The fused kernel allocates caches of its own, so no other call may read or initialize the caches.
    """

    root_kernels = (READ_CACHE,)
    # The fused kernel needs no more of the target than the calls that it replaces.
    supports = Support.DYNAMIC_SIZES | Support.STATE | Support.OVERSIZED_CALLS
    is_cost_guided = False
    is_in_place = True

    def pattern(self) -> None:
        self.updates = [self._only_update(self.root.args[name]) for name in ("keys", "values")]

    def check(self) -> None:
        require(self.root.args["keys"] is not self.root.args["values"], "the keys and values share a cache")
        query = self.root.args["query"]
        for update in self.updates:
            rows = update.args["rows"]
            require(update.args["position"] is self.root.args["position"], "the positions differ")
            require(type(rows) is Tensor, "the new rows are not computed")
            require(rows.shape[1] == query.shape[1], "the new rows are not those of the queries")

    def rewrite(self, draft: Draft) -> Replacements:
        for update in self.updates:
            draft.absorb_write(update)
        args = self.root.args
        new_rows = [update.args["rows"] for update in self.updates]
        caches = [args["keys"], args["values"]]
        unused_length = 0
        settings = [args["position"], unused_length, *CAUSAL.values()]
        return {
            self.root.result: draft.call(UPDATE_AND_READ_CACHE, args["query"], *new_rows, *caches, *settings)
        }

    def _only_update(self, cache: Operand) -> Call:
        """Returns the update before the root, if only these two calls access the cache."""
        require(self.graph.count_uses(cache) == 2, "the cache has other uses")
        update, *others = self.graph.users(cache)
        require(
            update.name == UPDATE_CACHE and update.args["cache"] is cache, "the first access is no update"
        )
        require(others == [self.root], "another call accesses the cache")
        return update
