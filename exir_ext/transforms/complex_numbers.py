"""Rewrites complex arithmetic and Fourier transforms as real arithmetic on the real and imaginary parts.

A complex tensor is then whole only where the method takes or returns one, or where an operator has no rule.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ptekit.exir_ext.graph.decompose import decomposition_of, inline
from ptekit.exir_ext.graph.editor import PINNED, Editor
from ptekit.exir_ext.graph.expressions import Site
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, is_getitem
from ptekit.exir_ext.graph.programs import depends_on_data, tensors_around, tensors_of
from ptekit.exir_ext.graph.roles import Role, assign_role, has_role
from ptekit.exir_ext.spectra import RULES
from ptekit.exir_ext.spectra.arithmetic import index_by_mask
from ptekit.exir_ext.spectra.parts import Complex, real_part
from ptekit.exir_ext.torch_internals import is_erased
from ptekit.exir_ext.transforms.dead_code import drop_dead_code
from ptekit.exir_ext.transforms.transform import Transform
from ptekit.exir_ext.verdict import Refusal

# These have a rule even if all of their tensors are real.
_SPECTRAL = (
    *(aten.stft.default, aten.stft.center, aten.fft_fftshift.default, aten.fft_ifftshift.default),
    *(aten.fft_irfft.default, aten.fft_irfft2.default, aten.fft_irfftn.default),
    *(aten.fft_hfft.default, aten.fft_hfft2.default, aten.fft_hfftn.default, aten._neg_view.default),
)
_ARCTANGENTS = (aten.atan2.default, aten.arctan2.default)
_ON_PAIRS: dict[Any, Any] = {aten.index.Tensor: index_by_mask}


@Transform
def split_complex_numbers(editor: Editor) -> None:
    """Computes complex arithmetic, Fourier transforms and `stft` in real numbers."""
    if editor.program.dialect != "EDGE" and any(map(is_spectral, editor.graph.nodes)):
        _Splitter(editor).run()
        drop_dead_code.rewrite(editor)


def is_spectral(node: Node) -> bool:
    """Says whether a node is a call on complex tensors, or a Fourier transform."""
    if node.op != "call_function" or has_role(node, Role.COMPLEX_BOUNDARY):
        return False
    return aten_op(node) in _SPECTRAL or any(tensor.is_complex() for tensor in tensors_around(node))


def _is_complex(node: Node) -> bool:
    return any(tensor.is_complex() for tensor in tensors_of(node))


class _Splitter:
    """Goes through a graph in order, and computes the parts of each complex result from those before it."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._tables: dict[Hashable, Node] = {}
        self._parts: dict[Node, tuple[Node, Node]] = {}
        # Maps each complex call that a rule has replaced to the call that joins its parts, if there is one.
        self._joined: dict[Node, Node | None] = {}

    def run(self) -> None:
        phases = self._phases()
        pending = list(reversed(self._editor.graph.nodes))
        while pending:
            node = pending.pop()
            if is_erased(node) or aten_op(node) is aten._assert_tensor_metadata.default:
                continue
            if node.op == "output":
                self._keep_whole(node)
            elif is_spectral(node) or node in phases:
                pending += reversed(self._split(node))

    def _phases(self) -> set[Node]:
        """Returns the calls of `atan2` on what comes from a spectrum, which are `angle` written out."""
        downstream: set[Node] = set()
        for node in self._editor.graph.nodes:
            if is_spectral(node) or not downstream.isdisjoint(node.all_input_nodes):
                downstream.add(node)
        return {node for node in downstream if aten_op(node) in _ARCTANGENTS}

    def _split(self, node: Node) -> list[Node]:
        """Applies a call's rule, or else decomposes it and returns the new calls, which are still complex."""
        if PINNED not in node.meta:
            if self._apply_rule(node):
                return []
            if traced := decomposition_of(node):
                return inline(self._editor, node, traced)
        self._keep_whole(node)
        return []

    def _apply_rule(self, node: Node) -> bool:
        is_part_of_whole = is_getitem(node) and node.args[0] not in self._joined
        # A size that depends on data must come from one call, and not from one for each part.
        rules = _ON_PAIRS if depends_on_data(node) else RULES
        if aten_op(node) not in rules or is_part_of_whole:
            return False
        site = Site(self._editor, node, self._tables)
        given: Any = node.args if is_getitem(node) else tuple(arguments(node).values())
        try:
            result = rules[aten_op(node)](site, *map_arg(given, lambda operand: self._read(site, operand)))
        except Refusal:
            return False
        if _is_complex(node):
            result = _like(node.meta["val"], Complex.of(result))
            self._parts[node] = result.real.node, result.imag.node
            self._joined[node] = None
        else:
            # A call such as `zeros_like(z, dtype=torch.float32)` has a real result.
            site.substitute(real_part(result))
        return True

    def _read(self, site: Site, node: Node) -> Any:
        """Returns an operand as a rule takes it: a `Complex` if it is complex, and else an `Expression`."""
        if not _is_complex(node):
            return site.read(node)
        if node not in self._parts:
            if node in self._editor.constants:
                value = self._editor.constants[node].resolve_conj()
                parts = [site.constant(part) for part in (value.real, value.imag)]
            else:
                pairs = site.read(node).apply(aten.view_as_real.default)
                assign_role(pairs.node, Role.COMPLEX_BOUNDARY)
                parts = [pairs.apply(aten.select.int, -1, index) for index in range(2)]
            self._parts[node] = parts[0].node, parts[1].node
        return Complex(*map(site.read, self._parts[node]))

    def _keep_whole(self, user: Node) -> None:
        """Gives a node whole tensors in place of its complex operands that have been replaced by parts."""
        for operand in user.all_input_nodes:
            if operand in self._joined:
                self._joined[operand] = whole = self._joined[operand] or self._join(operand)
                user.replace_input_with(operand, whole)

    def _join(self, node: Node) -> Node:
        """Computes `real * 1 + imag * 1j`.

        The runtime has no kernel for `torch.complex`, and its complex product fails on a single number.
        """
        site = Site(self._editor, node)
        pairs = Complex(*map(site.read, self._parts[node])).as_pairs()
        assign_role(node, Role.COMPLEX_BOUNDARY)
        dtype = node.meta["val"].dtype
        widened = pairs.apply(aten._to_copy.default, dtype=dtype, memory_format=torch.contiguous_format)
        terms = widened * site.constant(torch.tensor([1, 1j], dtype=dtype))
        return (terms.apply(aten.select.int, -1, 0) + terms.apply(aten.select.int, -1, 1)).node


def _like(expected: Any, z: Complex) -> Complex:
    """Gives both parts the precision and the shape of a call's result, if a real operand was broadcast."""
    if not torch.is_tensor(expected):
        return z
    z = z.map(lambda part: part.to(expected.dtype.to_real()))
    # Shapes are compared as text, since comparing SymInts would add guards.
    if str(z.real.value.shape) == str(z.imag.value.shape):
        return z
    return Complex(z.real, z.imag.apply(aten.expand.default, z.real.sizes()))
