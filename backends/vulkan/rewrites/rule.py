"""The base class of rewrite rules."""

from collections.abc import Iterable
from typing import ClassVar

from ptekit.backends.vulkan.ir import Call
from ptekit.backends.vulkan.rewrites.draft import Draft
from ptekit.backends.vulkan.rewrites.editor import Editor, Replacements
from ptekit.backends.vulkan.rewrites.matcher import Matcher
from ptekit.backends.vulkan.rewrites.support import Support


class Rule:
    """A local rewrite in three steps: `pattern`, `check` and `rewrite`.

    The driver sets `root` to each call of `root_kernels` in turn, and runs the steps. A step passes what it
    finds to the next one in attributes. Any step may raise a `Refusal`, which leaves the graph unchanged.

    To add a rule, put a subclass in a file in `rules/` and decorate it with `register`.
    """

    # The kernels of the calls at which the pattern starts.
    root_kernels: ClassVar[tuple[str, ...]]
    supports: ClassVar[Support] = Support.NOTHING
    # If true, a change is kept only if the calls that it adds cost less than the calls that it removes.
    is_cost_guided: ClassVar[bool] = True
    # If true, the new calls take the root's position, do not merge with the graph's views and permutes, and
    # are shared between matches. Otherwise each new call goes just before its first user. A rule that
    # supports state always works in place.
    is_in_place: ClassVar[bool] = False
    # If true, the program would be wrong without the rewrite, so a refusal after `check` is an error.
    is_required: ClassVar[bool] = False

    root: Call

    def __init__(self, editor: Editor) -> None:
        self.graph = Matcher(editor, self.supports)
        self.target = editor.target
        self.prepare()

    def prepare(self) -> None:
        """Analyzes the whole graph once, before the rule is offered any call."""

    def alternatives(self) -> Iterable["Rule"]:
        """Returns the rules to try on `root`, in order. Override it if there are several ways to match."""
        return (self,)

    def pattern(self) -> None:
        """Finds the other calls of the match, starting from `root`."""

    def check(self) -> None:
        """Refuses the match unless the rewrite would compute the same values."""

    def rewrite(self, draft: Draft) -> Replacements:
        """Builds the new calls, and returns which of their results replace which tensors of the graph."""
        raise NotImplementedError
