"""Makes a functional copy of a program, which is the first step of every flow that may edit one."""

from contextlib import nullcontext

from torch.export import ExportedProgram

from ptekit.exir_ext.graph.assumptions import sizes_protected
from ptekit.exir_ext.graph.functionalize import functionalize
from ptekit.exir_ext.graph.programs import copy_program
from ptekit.exir_ext.safeguards.sequences import decompose_sequence_operators
from ptekit.exir_ext.safeguards.size_arithmetic import keep_python_arithmetic
from ptekit.exir_ext.safeguards.sizes import keep_empty_tensors_on_cpu, make_fixed_axes_static
from ptekit.exir_ext.safeguards.slices import clip_slices_explicitly, has_clipped_slices
from ptekit.exir_ext.safeguards.state import make_changes_storable
from ptekit.exir_ext.safeguards.tensors import check_strided_reads
from ptekit.exir_ext.torch_internals import assuming_nothing_of_sizes


def functional_copy(original: ExportedProgram) -> ExportedProgram:
    """Returns a functional copy that shares the weights and keeps its meaning through ExecuTorch's passes."""
    program = copy_program(original)
    with sizes_protected(program):
        make_fixed_axes_static(program)
        with assuming_nothing_of_sizes() if has_clipped_slices(program) else nullcontext():
            functionalize(program)
        clip_slices_explicitly(program)
        decompose_sequence_operators(program)
        keep_python_arithmetic(program)
        keep_empty_tensors_on_cpu(program)
        make_changes_storable(program)
        check_strided_reads(program, may_fold=True)
    return program
