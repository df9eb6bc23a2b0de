"""Refuses the tensors that a `.pte` cannot hold, or that ExecuTorch's runtime would reject or misread."""

from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import aten, first_input
from ptekit.exir_ext.graph.provenance import describe
from ptekit.exir_ext.graph.sizes import upper_bound
from ptekit.exir_ext.torch_internals import is_contiguous

_LARGEST_SIZE = 2**31 - 1
# This is the runtime's kTensorDimensionLimit.
_HIGHEST_RANK = 16


def check_tensors(outer: ExportedProgram) -> None:
    """Checks the ranks and sizes in the outer program, once its delegates are in place."""
    for node in (node for graph in programs.graphs(outer) for node in graph.nodes):
        check_rank(node)
        for size in (upper_bound(size) for tensor in programs.tensors_of(node) for size in tensor.shape):
            if size is None:
                raise PtekitError(
                    f"the size of what {describe(node)} gives depends on data, and has no upper bound. "
                    "ExecuTorch plans memory ahead: state one, as in torch._check(result.shape[0] <= 1000)"
                )
            if size > _LARGEST_SIZE:
                raise PtekitError(f"{describe(node)} has a size of {size}, and a .pte holds sizes in 32 bits")


def check_rank(node: Node) -> None:
    rank = max((tensor.dim() for tensor in programs.tensors_of(node)), default=0)
    if rank > _HIGHEST_RANK:
        raise PtekitError(
            f"{describe(node)} has {rank} axes, and ExecuTorch's runtime takes up to {_HIGHEST_RANK}"
        )


def check_strided_reads(program: ExportedProgram, *, may_fold: bool = False) -> None:
    """Refuses `as_strided` of a view, which would read other elements since ExecuTorch copies every view.

    With `may_fold`, it allows the calls that a transform may yet remove: those on constants, and unused ones.
    """
    nodes = program.graph.find_nodes(op="call_function", target=aten.as_strided.default)
    if nodes and may_fold:
        varying = programs.varying_nodes(program)
        nodes = [node for node in nodes if node.users and node in varying]
    for node in nodes:
        source = first_input(node).meta["val"]
        if not is_contiguous(source) or source.storage_offset() != 0:
            raise PtekitError(
                f"{describe(node)} reads the storage of a view: call .contiguous() or .clone() first"
            )
