"""What is checked of a program's methods, whichever way they are lowered."""

from collections.abc import Iterable, Mapping

from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram

from ptekit.exir_ext.graph.state import name_state, shared_state
from ptekit.exir_ext.options import Options
from ptekit.exir_ext.partition.lists import unmatched_modules
from ptekit.exir_ext.program.splice import HELD_STATE


class MethodChecks:
    """Made before delegating. It marks the methods' state."""

    def __init__(self, functional: Mapping[str, ExportedProgram], options: Iterable[Options]) -> None:
        name_state(functional.items())
        self._shared = shared_state(functional)
        graphs = [program.graph for program in functional.values()]
        self.warnings = [
            f"the model has no module {entry!r}"
            for each in options
            for entry in unmatched_modules(graphs, each)
        ]

    def warnings_after(self, delegated: Mapping[str, ExportedProgram]) -> list[str]:
        return [
            f"in PyTorch {' and '.join(users)} share {name.partition('/')[2]}, but here each has its own"
            for name, users in self._shared.items()
            if not all(_is_held(delegated[method], name) for method in users)
        ]


def _is_held(program: ExportedProgram, state: str) -> bool:
    """Whether state lives in a delegate that shares it with other methods."""
    return any(
        state in (getattr(module, "meta", None) or {}).get(HELD_STATE, ())
        for module in program.graph_module.children()
        if isinstance(module, LoweredBackendModule)
    )
