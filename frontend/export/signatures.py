"""Describes how each method is called, for the file's record of signatures."""

from collections.abc import Mapping

from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from ptekit.exir_ext.graph.axes import InputAxes, domain_of
from ptekit.exir_ext.pte.records import as_record
from ptekit.frontend.records.signature import KEY, NO_SYMBOL, DynamicAxis, Signature
from ptekit.frontend.records.structure import Structure


def signatures_of(
    methods: Mapping[str, ExportedProgram], functional: Mapping[str, ExportedProgram]
) -> dict[str, Signature]:
    """Describes each method. Only its functional copy says which inputs it writes to."""
    return {name: _signature(program, functional[name]) for name, program in methods.items()}


def as_named_data(signatures: Mapping[str, Signature]) -> dict[str, bytes]:
    return as_record(KEY, {name: signature.as_json() for name, signature in signatures.items()})


def _signature(program: ExportedProgram, functional: ExportedProgram) -> Signature:
    specs = program.graph_signature.input_specs
    inputs = [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]
    constants = {
        position: given.value for position, given in enumerate(inputs) if isinstance(given, ConstantArgument)
    }
    return Signature(
        parameters=_parameters(program),
        result=Structure.of(program.call_spec.out_spec),
        ranges=list(domain_of(program).spans.values()),
        dynamic_axes=_dynamic_axes(program),
        constants=constants,
        mutated=_mutated_inputs(functional),
    )


def _parameters(program: ExportedProgram) -> dict[str, Structure]:
    args, kwargs = Structure.of(program.call_spec.in_spec).children
    traced_names = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or []
    names = [name for name in traced_names if name not in kwargs.keys][: len(args.children)]
    names += [f"input_{position}" for position in range(len(names), len(args.children))]
    names += map(str, kwargs.keys)
    return dict(zip(names, [*args.children, *kwargs.children], strict=True))


def _dynamic_axes(program: ExportedProgram) -> list[DynamicAxis]:
    symbols = list(domain_of(program).spans)
    axes = []
    for axis in InputAxes(program):
        scale, symbol, offset = axis.affine
        number = symbols.index(symbol) if symbol in symbols else NO_SYMBOL
        axes.append(DynamicAxis(axis.position, axis.number, number, scale, offset))
    return axes


def _mutated_inputs(functional: ExportedProgram) -> list[int]:
    mutated = set(functional.graph_signature.user_inputs_to_mutate.values())
    names = functional.graph_signature.user_inputs
    return [position for position, name in enumerate(names) if isinstance(name, str) and name in mutated]
