"""Gathers the checks of a program's methods, each at the stage of lowering where it can be seen."""

from collections.abc import Callable, Mapping

from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.checks.assertions import check_assertions
from ptekit.exir_ext.checks.checklist import Checklist
from ptekit.exir_ext.checks.indices import check_indices
from ptekit.exir_ext.checks.int32 import check_assumption, mark_wide_integers
from ptekit.exir_ext.checks.kinds import Check
from ptekit.exir_ext.checks.positions import check_positions
from ptekit.exir_ext.checks.sizes import check_sizes
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.state import shared_state


class InputChecks:
    """The checks of all of a program's methods. Gathering them edits the functional programs.

    Create it before any transform runs, since transforms drop assertions. If checks are not `wanted`, it
    gathers none, but it still marks the calls that need 64 bits.
    """

    def __init__(self, methods: Mapping[str, ExportedProgram], *, wanted: bool) -> None:
        self._wanted = wanted
        self._shared_state = shared_state(methods)
        self._checklists = {method: Checklist(program) for method, program in methods.items()}
        if not wanted:
            return
        for method, program in methods.items():
            check_sizes(program, self._checklists[method])
            editor = Editor(program)
            check_assertions(editor, self._checklists[method])
            editor.commit()

    def by_method(self) -> dict[str, list[Check]]:
        return {method: checklist.checks for method, checklist in self._checklists.items()}

    def add_for_delegates(
        self, method: str, program: ExportedProgram, may_be_delegated: Callable[[Node], bool]
    ) -> None:
        """Adds the checks that a CPU kernel would make itself. Call it once, before any decomposition."""
        if self._wanted:
            editor = Editor(program)
            check_positions(editor, self._checklists[method], self._shared_state)
            check_indices(editor, self._checklists[method], may_be_delegated)
            editor.commit()

    def add_for_downcasting(
        self, method: str, program: ExportedProgram, may_be_delegated: Callable[[Node], bool]
    ) -> None:
        """Prepares a program for a backend that downcasts int64 to int32, and checks what that assumes."""
        checklist = self._checklists[method]
        assumptions = mark_wide_integers(program, checklist.input_intervals, may_be_delegated)
        if self._wanted and assumptions:
            editor = Editor(program)
            for assumption in assumptions:
                check_assumption(editor, checklist, assumption)
            editor.commit()
