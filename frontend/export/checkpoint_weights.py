"""Puts a checkpoint's integers in the place of the dequantized weights that a task has traced.

Weights are matched by the values of their rows, and not by their names. So it does not matter how the loader
renamed, transposed or reordered them, and a weight that anything has changed stays as it is.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch.export import ExportedProgram

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.chunks import chunks
from ptekit.exir_ext.encodings.layers import Layer, LayerKind, layer_of
from ptekit.exir_ext.encodings.operators import add_quantized_weight
from ptekit.exir_ext.encodings.packed import BITS, Packed, transposed_if
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import aten, set_arguments
from ptekit.exir_ext.offload.heap import release_freed_memory
from ptekit.exir_ext.offload.lazy_tensor import in_memory
from ptekit.exir_ext.offload.mapped_files import Spill, release_spilled_pages
from ptekit.exir_ext.transforms import drop_dead_code
from ptekit.frontend.sources.models.hubs import loading_from_hub
from ptekit.frontend.sources.models.published.tensors import QuantizedTensor
from ptekit.frontend.sources.models.task_model import TaskModel

_DIGEST = np.dtype("S32")


@dataclass
class _Stored:
    """One of the checkpoint's tensors."""

    scheme: str
    # What becomes of the tensor, in the words of the report.
    outcome: str
    packed: Packed | None = None
    # The order of the columns in `packed`, if that is not the model's.
    order: torch.Tensor | None = None
    # The digest of each row's values. As Python objects, they would take ten times the memory.
    digests: np.ndarray = field(default_factory=lambda: np.empty(0, _DIGEST))

    def rows_with(self, digests: np.ndarray) -> list[int] | None:
        """Returns the number of the row that has each digest, or None if one is missing."""
        numbers = {digest: number for number, digest in enumerate(self.digests.tolist())}
        wanted = digests.tolist()
        return [numbers[digest] for digest in wanted] if numbers.keys() >= set(wanted) else None


def keep_integers(programs: Iterable[ExportedProgram], source: TaskModel, quantize: str | None) -> list[str]:
    """Edits the programs in place, and returns the report's lines on the checkpoint.

    With `quantize`, a weight is left to the quantizer if it has more bits than that, or suits no kernel.
    """
    # An embedder may have no config, so this takes the checkpoint only if the task has opened it.
    checkpoint = vars(source).get("published")
    if checkpoint is None or not source.pretrained:
        return []
    announce("packing the checkpoint's integers")
    spill = Spill()
    store = partial(_store, dtype=source.dtype, quantize=quantize, spill=spill)
    with loading_from_hub("hf", source.name, pretrained=False):
        # A loop's variable would keep each tensor's floats while the next one is read.
        stored = list(map(store, checkpoint.quantized_tensors()))
    if any(tensor.packed for tensor in stored):
        index = _Index(stored, spill)
        for program in programs:
            _replace_weights(Editor(program), index)
    counts = Counter((tensor.scheme, tensor.outcome) for tensor in stored)
    lines = [f"{count} x {scheme}: {outcome}" for (scheme, outcome), count in counts.items()]
    return [*checkpoint.remarks, *lines]


def _store(tensor: QuantizedTensor, dtype: torch.dtype, quantize: str | None, spill: Spill) -> _Stored:
    as_floats = "dequantized for --quantize, with the error under weights" if quantize else "dequantized"
    packed = tensor.packed()
    release_freed_memory()
    if packed is None or tensor.grid is None:
        return _Stored(tensor.scheme, f"{as_floats}, since it is no matrix of scaled integers")
    if quantize and (packed.bits > BITS.get(quantize, 8) or not _suits_kernels(packed)):
        return _Stored(tensor.scheme, as_floats)
    digests = _digests(tensor.floats, dtype)
    outcome = f"{as_floats}, since no linear layer or embedding uses it unchanged"
    return _Stored(tensor.scheme, outcome, packed.moved(spill.moved), tensor.grid.order, digests)


def _suits_kernels(packed: Packed) -> bool:
    """Says whether a weight has an encoding that ptekit's own quantizer writes, for which kernels exist."""
    return packed.bits == 4 or (packed.scales is not None and packed.scales.shape[1] == 1)


def _digests(matrix: torch.Tensor, dtype: torch.dtype) -> np.ndarray:
    """Returns a digest of each row's values in this dtype."""
    digests = np.empty(len(matrix), _DIGEST)
    for part in chunks(*matrix.shape):
        # Adding zero gives the two zeros one spelling.
        rows = (in_memory(matrix.detach()[part]).to(dtype) + 0).contiguous().view(torch.uint8).numpy()
        digests[part] = [hashlib.sha256(row).digest() for row in rows]
    return digests


class _Index:
    """Finds the checkpoint's integers for a float weight. Tied weights get the same tensors."""

    def __init__(self, stored: list[_Stored], spill: Spill) -> None:
        self._stored = stored
        self._spill = spill
        digests = np.concatenate([tensor.digests for tensor in stored])
        owners = np.arange(len(stored)).repeat([len(tensor.digests) for tensor in stored])
        order = digests.argsort()
        self._sorted_digests = digests[order]
        # For each of those, the place in `stored` of the tensor that has the row.
        self._owners = owners[order]
        self._selections: dict[bytes, Packed] = {}

    def find(self, weight: torch.Tensor, *, may_reorder: bool) -> tuple[Packed, torch.Tensor | None] | None:
        """Returns the packed weight and the order of its columns, if one tensor has all of its rows."""
        digests = _digests(weight, weight.dtype)
        key = hashlib.sha256(digests.tobytes()).digest()
        found = None
        # Equal tensors all count as kept.
        for tensor in self._tensors_with(digests[0]):
            assert tensor.packed is not None
            rows = tensor.rows_with(digests)
            if rows is None or (tensor.order is not None and not may_reorder):
                continue
            tensor.outcome = f"kept with no loss, as {tensor.packed.encoding}"
            if not _suits_kernels(tensor.packed):
                tensor.outcome += ", which has no kernel on most backends: --quantize int8 converts it"
            if found is None:
                if key not in self._selections:
                    self._selections[key] = _select(tensor.packed, rows, self._spill)
                found = self._selections[key], tensor.order
        return found

    def _tensors_with(self, digest: bytes) -> list[_Stored]:
        start = self._sorted_digests.searchsorted(digest, "left")
        stop = self._sorted_digests.searchsorted(digest, "right")
        return [self._stored[place] for place in np.unique(self._owners[start:stop])]


def _select(packed: Packed, rows: list[int], spill: Spill) -> Packed:
    if rows == list(range(len(packed.values))):
        return packed
    selected = packed.moved(lambda part: spill.moved(part[rows]))
    release_spilled_pages()
    return replace(selected, shape=(len(rows), *packed.shape[1:]))


def _replace_weights(editor: Editor, index: _Index) -> None:
    for layer in list(filter(None, map(layer_of, editor.graph.nodes))):
        weight = editor.viewed_constant(layer.weight)
        if weight is None or layer.is_convolution:
            continue
        rows = transposed_if(layer.is_transposed, weight)
        if found := index.find(rows, may_reorder=layer.kind is LayerKind.LINEAR):
            _replace_weight(editor, layer, *found)
    drop_dead_code.rewrite(editor)
    editor.commit()


def _replace_weight(editor: Editor, layer: Layer, packed: Packed, order: torch.Tensor | None) -> None:
    call = layer.call
    oriented = replace(packed, is_transposed=layer.is_transposed)
    changes = {
        layer.weight_name: add_quantized_weight(editor, call, oriented, layer.weight.meta["val"].dtype)
    }
    if order is not None:
        # A kernel needs a group's columns to be neighbours, so the input is put in their order.
        columns = editor.constant_for(order, f"{call.name}_order")
        last_axis = layer.input.meta["val"].dim() - 1
        changes[layer.input_name] = editor.call(
            call, aten.index_select.default, layer.input, last_axis, columns
        )
    set_arguments(call, **changes)
