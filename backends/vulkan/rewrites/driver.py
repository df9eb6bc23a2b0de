"""Applies rewrite rules to a graph: it matches, drafts, guards and commits."""

from collections.abc import Sequence

from ptekit.backends.vulkan.ir import Call, Graph, Tensor, Value
from ptekit.backends.vulkan.rewrites.draft import Draft
from ptekit.backends.vulkan.rewrites.editor import Change, Editor, Replacements
from ptekit.backends.vulkan.rewrites.guards import GUARDS
from ptekit.backends.vulkan.rewrites.matcher import Matcher
from ptekit.backends.vulkan.rewrites.registry import Sweep
from ptekit.backends.vulkan.rewrites.rule import Rule
from ptekit.backends.vulkan.rewrites.support import Support
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.verdict import Refusal, require


def apply_rules(sweeps: Sequence[Sweep], graph: Graph, target: Target) -> None:
    """Rewrites the graph in place, with one walk over its calls for each sweep."""
    root_kernels = {kernel for sweep in sweeps for rule in sweep for kernel in rule.root_kernels}
    if not any(call.name in root_kernels for call in graph.calls):
        return
    editor = Editor(graph, target)
    for sweep in sweeps:
        _walk(editor, [rule_type(editor) for rule_type in sweep])
    editor.finish()


def propose(rule: Rule, root: Call) -> Change | None:
    """Returns the change that a rule makes at a call, or None if the rule or a guard refuses it."""
    rule.root = root
    rule.graph.seen = {root: None}
    try:
        rule.pattern()
        rule.check()
    except Refusal:
        return None
    try:
        change = _draft_change(rule)
        for guard in GUARDS:
            guard(change, rule)
    except Refusal as refusal:
        if rule.is_required:
            raise PtekitError(f"cannot replace {root.name} for {rule.target.name}: {refusal}") from None
        return None
    return change


def _walk(editor: Editor, rules: list[Rule]) -> None:
    """Offers every call to the rules, and then the calls that the rules have added meanwhile."""
    # Only a falling cost guarantees that rewriting the results of rewrites comes to an end.
    cost_guided_rules = [rule for rule in rules if rule.is_cost_guided]
    initial_count = len(editor.calls)
    for index, call in enumerate(editor.calls):
        if editor.is_removed(call):
            continue
        if change := _first_change(rules if index < initial_count else cost_guided_rules, call):
            editor.commit(change)


def _first_change(rules: list[Rule], root: Call) -> Change | None:
    for rule in rules:
        if root.name in rule.root_kernels and rule.graph.can_rewrite(root):
            rule.root = root
            for alternative in rule.alternatives():
                if change := propose(alternative, root):
                    return change
    return None


def _draft_change(rule: Rule) -> Change:
    is_in_place = rule.is_in_place or Support.STATE in rule.supports
    draft = Draft(rule.graph, rule.root, is_in_place=is_in_place)
    replacements = {old: new for old, new in rule.rewrite(draft).items() if new is not old}
    require(replacements, "nothing is replaced")
    added = draft.calls_needed_for(replacements.values())
    _inherit_shapes_and_layouts(replacements, added)
    removed = _unused_after(rule.graph, replacements, added, draft.absorbed_writes)
    draft.attribute_the_rest_to(removed)
    return Change(rule.root, replacements, added, removed, is_in_place)


def _inherit_shapes_and_layouts(replacements: Replacements, added: list[Call]) -> None:
    """Gives each new tensor the layout and the size formulas of the tensor that it replaces."""
    new_results = {result for call in added for result in call.results}
    for old, new in replacements.items():
        if isinstance(new, Tensor) and new in new_results and new.bounds == old.bounds:
            new.shape = old.shape
            new.layout = old.layout


def _unused_after(
    graph: Matcher, replacements: Replacements, added: list[Call], absorbed_writes: list[Call]
) -> list[Call]:
    """Returns the calls that nothing needs once the tensors have been replaced."""
    editor = graph.editor
    read_by_new_calls = {*replacements.values(), *(value for call in added for value in call.reads())}
    unused = dict.fromkeys(absorbed_writes)

    def is_needed(value: Value) -> bool:
        if value in read_by_new_calls:
            return True
        if value in replacements:
            return False
        return graph.is_output(value) or any(user not in unused for user in editor.users(value))

    stack: list[Value] = list(replacements)
    while stack:
        call = editor.producer(stack.pop())
        if call and call not in unused and graph.can_rewrite(call) and not any(map(is_needed, call.results)):
            unused[call] = None
            stack += call.reads()
    return list(unused)
