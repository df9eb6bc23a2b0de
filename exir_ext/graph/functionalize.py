"""Makes a program functional, so that no call mutates a tensor and mutations show in the signature."""

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, OutputKind, OutputSpec, TensorArgument
from torch.fx import Node

from ptekit.exir_ext.decoder_operators import write_rows
from ptekit.exir_ext.graph.aliases import keep_values_from_before_assignments, merge_tied_state
from ptekit.exir_ext.graph.assumptions import retrace_for_all_sizes
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, first_input, may_alias_input, mutates
from ptekit.exir_ext.graph.programs import graphs, outputs, tensors_of
from ptekit.exir_ext.graph.subclasses import unwrap_subclasses
from ptekit.exir_ext.torch_internals import SpecViolationError, set_dialect, set_inputs_and_outputs

# For each of these operators, `name_(x, ...)` stores in `x` exactly what `name(x, ...)` returns.
_PLAIN_IN_PLACE = frozenset(
    {"add", "sub", "mul", "div", "neg", "clamp", "clamp_min", "clamp_max", "detach"}
    | {"relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "sigmoid", "tanh"}
    | {"hardtanh", "hardswish", "hardsigmoid"}
)
_DROPOUTS = (
    *(aten.dropout.default, aten.feature_dropout.default, aten.alpha_dropout.default),
    *(aten.dropout_.default, aten.feature_dropout_.default, aten.alpha_dropout_.default),
)
# With one of these set, an operator can update statistics that its schema calls read-only.
_TRAINING_FLAGS = ("train", "training", "use_input_stats")


def functionalize(program: ExportedProgram) -> None:
    """Makes a program functional, in place.

    Most models overwrite only fresh tensors, and so are spared PyTorch's slow retrace.
    """
    if program.dialect != "TRAINING":
        return
    unwrap_subclasses(program)
    editor = Editor(program)
    changed = False
    if any(mutates(node) for graph in graphs(program) for node in graph.nodes):
        changed |= merge_tied_state(editor)
        changed |= keep_values_from_before_assignments(editor)
    for node in list(editor.graph.nodes):
        if aten_op(node) in _DROPOUTS and not arguments(node)["train"]:
            editor.replace(node, first_input(node))
            changed = True
        elif mutates(node) and (out_of_place := _out_of_place_operator(node)):
            node.target = out_of_place
            changed = True
    if changed:
        editor.commit()
    obstacles = list(filter(_needs_retrace, editor.graph.nodes))
    if not all(map(_is_kv_cache_store, obstacles)):
        try:
            retrace_for_all_sizes(program, {})
        except SpecViolationError:
            # PyTorch drops copies, and then cannot tell apart two buffers that are given one value.
            retrace_for_all_sizes(program, {aten.copy.default: _as_clone})
    else:
        if obstacles:
            _return_updated_caches(editor, obstacles)
        set_dialect(program, is_functional=True)


def _is_kv_cache_store(node: Node) -> bool:
    """Says whether a node is `cache.copy_(write_rows(cache, ...))`, and nothing else uses that buffer."""
    if aten_op(node) is not aten.copy_.default or node.users:
        return False
    cache = first_input(node)
    new = arguments(node)["src"]
    return cache.op == "placeholder" and set(cache.users) == {node, new} and aten_op(new) is write_rows


def _return_updated_caches(editor: Editor, stores: list[Node]) -> None:
    """Replaces the stores to KV caches by outputs that the signature declares as buffer mutations."""
    program = editor.program
    updated_caches = [arguments(node)["src"] for node in stores]
    mutations = []
    for updated in updated_caches:
        target = editor.input_specs[first_input(updated)].target
        mutations.append(OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(updated.name), target))
    editor.graph.output_node().args = ((*updated_caches, *outputs(editor.graph)),)
    for node in stores:
        editor.graph.erase_node(node)
    old = program.graph_signature
    signature = ExportGraphSignature(old.input_specs, [*mutations, *old.output_specs])
    set_inputs_and_outputs(program, signature, program.state_dict, program.constants)
    editor.commit()


def _as_clone(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """Decomposes `aten.copy` into a clone, which PyTorch's retrace keeps."""
    return source.to(target.dtype).expand(target.shape).clone(memory_format=torch.contiguous_format)


def _out_of_place_operator(node: Node) -> OpOverload | None:
    """Returns the operator that can replace an in-place call, provided that nothing else sees its target."""
    name, overload = aten_op(node).__name__.split(".")
    name_without_underscore = name[:-1]
    if aten_op(node).namespace != "aten" or name_without_underscore not in _PLAIN_IN_PLACE:
        return None
    target = first_input(node)
    # An in-place call keeps its target's dtype, where the out-of-place operator would promote it.
    dtypes = {tensor.dtype for operand in node.all_input_nodes for tensor in tensors_of(operand)}
    if len(target.users) > 1 or may_alias_input(target) or len(dtypes) > 1:
        return None
    return getattr(getattr(aten, name_without_underscore), overload, None)


def _needs_retrace(node: Node) -> bool:
    op = aten_op(node)
    if isinstance(op, OpOverload):
        return mutates(node) or any(arguments(node).get(flag) for flag in _TRAINING_FLAGS)
    return isinstance(op, HigherOrderOperator)
