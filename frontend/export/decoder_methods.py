"""Gives a decoder `prefill` and `decode`, which call the same compiled code as its `forward`."""

from dataclasses import replace

import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram

from ptekit.exir_ext.decoder_style import DECODE, PREFILL, DecoderStyle
from ptekit.exir_ext.graph import programs
from ptekit.frontend.records.signature import Signature


def obstacle_to_decode_method(forward: ExportedProgram) -> str | None:
    """Says why a delegated `forward` cannot have the other two methods beside it, if it cannot."""
    if programs.mutated_weights(forward):
        return "some of its state is outside the delegate, where methods cannot share it"
    calls = [node for node in forward.graph.nodes if node.op == "call_function"]
    sizes = [size for call in calls for tensor in programs.tensors_of(call) for size in tensor.shape]
    if len(_delegates(forward)) != 1 or not all(isinstance(size, int) for size in sizes):
        return "it is not one partition"
    return None


def decoder_methods(forward: ExportedProgram, style: DecoderStyle) -> dict[str, ExportedProgram]:
    """Returns `prefill` and `decode`, given the delegated `forward`, whose first input is the tokens."""
    methods = {name: programs.copy_program(forward) for name in (PREFILL, DECODE)}
    for name, method in methods.items():
        spec = CompileSpec(style.method_name_spec, name.encode())
        for attribute, delegate in _delegates(forward).items():
            method.graph_module.add_module(attribute, _with_spec(delegate, spec))
    tokens = programs.user_inputs(methods[DECODE])[0]
    tokens.meta["val"] = tokens.meta["val"].new_empty(1, 1)
    methods[DECODE].range_constraints.clear()
    return methods


def decoder_signatures(forward: Signature) -> dict[str, Signature]:
    return {PREFILL: forward, DECODE: replace(forward, ranges=[], dynamic_axes=[])}


def _delegates(program: ExportedProgram) -> dict[str, LoweredBackendModule]:
    children = program.graph_module.named_children()
    return {name: child for name, child in children if isinstance(child, LoweredBackendModule)}


def _with_spec(delegate: LoweredBackendModule, spec: CompileSpec) -> torch.nn.Module:
    """Returns a delegate with the same payload. The original already brings the named data to the file."""
    others = [other for other in delegate.compile_specs if other.key != spec.key]
    copy = LoweredBackendModule(
        edge_program=delegate.original_module,
        backend_id=delegate.backend_id,
        processed_bytes=delegate.processed_bytes,
        compile_specs=[*others, spec],
    )
    copy.meta = delegate.meta
    return copy
