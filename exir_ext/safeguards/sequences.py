"""Decomposes recurrent layers and complex arithmetic for every backend alike.

PyTorch's own decompositions fix a dynamic length, hide the layers' weights from quantization, and use
Fourier transforms for which ExecuTorch has no kernels.
"""

from torch.export import ExportedProgram
from torch.fx import GraphModule

from ptekit.exir_ext.sequence_operators import ORIGINALS
from ptekit.exir_ext.transforms import apply_transforms
from ptekit.exir_ext.transforms.complex_numbers import is_spectral, split_complex_numbers
from ptekit.exir_ext.transforms.recurrent_layers import is_recurrent, unroll_recurrent_layers


def decompose_sequence_operators(program: ExportedProgram) -> None:
    """Rewrites a functional program in place. The bodies of its control flow keep ATen's operators."""
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            _restore_originals(module)
    wanted = ((unroll_recurrent_layers, is_recurrent), (split_complex_numbers, is_spectral))
    transforms = [transform for transform, applies in wanted if any(map(applies, program.graph.nodes))]
    if transforms:
        apply_transforms(program, transforms)


def _restore_originals(module: GraphModule) -> None:
    """Gives each call of a twin its ATen operator, by whose name the user's lists and the report know it."""
    twins = [node for node in module.graph.nodes if node.target in ORIGINALS]
    for node in twins:
        node.target = ORIGINALS[node.target]
    if twins:
        module.recompile()
