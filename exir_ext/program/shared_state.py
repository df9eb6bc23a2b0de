"""Checks that the state which methods share in PyTorch is shared in the file too.

The runtime gives each method its own copy of state, unless a delegate shares it by name.
"""

from collections.abc import Mapping, Sequence

from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.program.splice import HELD_STATE


def require_state_to_stay_shared(
    shared: Mapping[str, Sequence[str]], delegated: Mapping[str, ExportedProgram]
) -> None:
    """Raises an error if methods that share state in PyTorch would each get a copy of it.

    `shared` maps the name of each piece of state to the methods that use it.
    """
    for name, methods in shared.items():
        if not all(_is_held(delegated[method], name) for method in methods):
            raise PtekitError(
                f"in PyTorch {' and '.join(methods)} share {name.partition('/')[2]}, and in the file each "
                "would have a copy of its own. Only a CUDA delegate that holds state can share it. Pass it "
                "in and out of the methods, or join them into one. If each is to have its own, export each "
                "from a copy.deepcopy of the model"
            )


def _is_held(program: ExportedProgram, state: str) -> bool:
    """Says whether state lives in a delegate that shares it with other methods."""
    return any(
        state in (getattr(module, "meta", None) or {}).get(HELD_STATE, ())
        for module in program.graph_module.children()
        if isinstance(module, LoweredBackendModule)
    )
