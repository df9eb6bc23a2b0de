"""The pass that gives each call the form which a table chose for it."""

from functools import partial

from ptekit.backends.vulkan.economies.editor import Draft, Editor, Replacements, editing
from ptekit.backends.vulkan.ir import Call, Graph
from ptekit.backends.vulkan.target import Quirk, Target
from ptekit.backends.vulkan.tuning.forms import FORMS, Form
from ptekit.backends.vulkan.tuning.problems import key_of, problem_of
from ptekit.exir_ext.tuning import BY_RULE, record_problem
from ptekit.exir_ext.verdict import require


def follow_tuning(graph: Graph, target: Target) -> None:
    choices = dict(target.tuning.choices if target.tuning else ())
    with editing(graph, target) as editor:
        for call in list(editor.calls(*FORMS)):
            if forms := _workable(editor, call):
                record_problem(problem_of(call, forms, target))
            chosen = choices.get(key_of(call, target))
            if chosen in forms:
                editor.attempt(partial(_rewrite, FORMS[call.name][chosen], call), at_any_price=True)
            elif chosen != BY_RULE and (chosen or forms):
                why = (
                    f"its tuned form, {chosen}, does not suit this export"
                    if chosen
                    else "the tuning table lacks its shapes"
                )
                graph.notes |= dict.fromkeys(call.debug_handles[:1], f"{why}, so the rules chose its form")


def _workable(editor: Editor, call: Call) -> list[str]:
    return [name for name, form in FORMS[call.name].items() if editor.could(partial(_rewrite, form, call))]


def _rewrite(form: Form, call: Call, draft: Draft) -> Replacements:
    require(
        Quirk.UNSTEADY_PRODUCTS not in draft.target.quirks, "the rules keep to what is steady on the target"
    )
    draft.works_for(call)
    return {call.tensor_results[0]: form(draft, call)}
