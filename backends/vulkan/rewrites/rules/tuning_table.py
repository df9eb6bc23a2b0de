"""Gives each call the variant that the target's tuning table chose for it."""

from collections.abc import Iterator

from ptekit.backends.vulkan.rewrites.driver import propose
from ptekit.backends.vulkan.rewrites.registry import Stage, register
from ptekit.backends.vulkan.rewrites.rule import Rule
from ptekit.backends.vulkan.rewrites.support import Support
from ptekit.backends.vulkan.rewrites.tuning.problems import problem_key, problem_of
from ptekit.backends.vulkan.rewrites.tuning.variants import VARIANTS
from ptekit.exir_ext.tuning import BY_RULE, record_problem


@register(Stage.TUNED_VARIANTS, order=10)
class FollowTuningTable(Rule):
    """Reports each call's workable variants to `ptekit tune`, and applies the one that the table names."""

    root_kernels = tuple(kernel for variant in VARIANTS for kernel in variant.root_kernels)
    supports = Support.QUANTIZED_WEIGHTS
    is_cost_guided = False

    def prepare(self) -> None:
        self._choices = dict(self.target.tuning.choices if self.target.tuning else ())
        self._variants = [variant(self.graph.editor) for variant in VARIANTS]

    def alternatives(self) -> Iterator[Rule]:
        call = self.root
        candidates = (variant for variant in self._variants if call.name in variant.root_kernels)
        workable = {variant.name: variant for variant in candidates if propose(variant, call)}
        if workable:
            record_problem(problem_of(call, list(workable), self.target))

        chosen = self._choices.get(problem_key(call, self.target))
        if chosen in workable:
            yield workable[chosen]
        elif chosen and chosen != BY_RULE:
            self._note_default(f"its tuned variant, {chosen}, does not suit this export")
        elif not chosen and workable:
            self._note_default("the tuning table lacks its shapes")

    def _note_default(self, reason: str) -> None:
        self.graph.add_note(self.root.debug_handles[:1], f"{reason}, so it keeps its default variant")
