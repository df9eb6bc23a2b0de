"""Chooses the integers and the scales that represent a weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ptekit.exir_ext.chunks import chunks, map_chunks, scratch
from ptekit.exir_ext.encodings.packed import Packed, pack_integers, padded_width
from ptekit.exir_ext.offload.lazy_tensor import stored_elements
from ptekit.exir_ext.offload.mapped_files import release_pages
from ptekit.exir_ext.threads import single_threaded_operators

# For each number of bits, the values to which a group's largest magnitude is mapped in turn. Int4 has one
# more value below zero than above.
_PEAK_TARGETS = {4: (-8.0, -7.3, -8.6), 8: (127.0, 124.0, 131.0)}
_RANGES = {4: (-8, 7), 8: (-127, 127)}
# Error feedback takes a step for each column, so it needs many rows at once.
_CHUNK_WITH_FEEDBACK = 2**22
# Error feedback updates this many columns one by one, and then the rest by a single matmul.
_BLOCK = 128
# The share of the mean energy that is added to each input's. It prevents overfitting to a few samples.
_DAMPING = 0.05


@dataclass(frozen=True)
class InputMoments:
    """The second moments of the input vectors by which a weight's rows are multiplied."""

    # The sum of the vectors' outer products or, for very long vectors, only its diagonal.
    products: torch.Tensor

    @property
    def squares(self) -> torch.Tensor:
        return self.products.diagonal() if self.products.dim() == 2 else self.products

    @property
    def energies(self) -> torch.Tensor:
        """Returns the mean square of each input relative to that of all inputs, with damping."""
        return self.squares / (float(self.squares.mean()) or 1) + _DAMPING


class Rounded(NamedTuple):
    """A weight in fewer bits, and what it has lost."""

    packed: Packed
    # The RMS of the rounding error over the RMS of the weight.
    error: float


class _Energies(NamedTuple):
    """The sums of squares of some rows of a weight, and of their rounding errors."""

    weight: float
    error: float


@torch.no_grad()
def round_to_fp16(weight: torch.Tensor) -> Rounded:
    packed = Packed.of_fp16(weight)
    weight = stored_elements(weight)

    def measure(rows: slice) -> _Energies:
        return _energies(_float_rows(weight, rows), packed.values[rows].float())

    return Rounded(packed, _relative_error(map_chunks(measure, chunks(len(weight), weight[0].numel()))))


@torch.no_grad()
def quantize(
    weight: torch.Tensor, bits: int, group: int | None, moments: InputMoments | None = None
) -> Rounded:
    """Quantizes a weight symmetrically. With no `group`, each row has one scale."""
    weight = stored_elements(weight)
    width = weight[0].numel()
    group = group if group and group < width else None
    padded = padded_width(width, bits, group)
    importance = F.pad(moments.energies, (0, padded - width)).view(-1, group or padded) if moments else None
    feedback = _ErrorFeedback(moments) if moments and moments.products.dim() == 2 else None
    values = torch.empty(len(weight), padded * bits // 8, dtype=torch.int8 if bits == 8 else torch.uint8)
    scales = torch.empty(len(weight), padded // (group or padded))

    def fill(rows: slice) -> _Energies:
        groups = _float_rows(weight, rows)
        if padded > width:
            groups = F.pad(groups, (0, padded - width))
        groups = groups.unflatten(1, (scales.shape[1], -1))
        best_scales = _best_scales(groups, bits, importance)
        scales[rows] = best_scales.squeeze(-1)
        steps = best_scales.where(best_scales != 0, 1)
        ratios = torch.div(groups, steps, out=scratch("integers", groups.shape))
        integers = ratios.flatten(1).round_().clamp_(*_RANGES[bits])
        if feedback:
            steps = steps.expand_as(groups).flatten(1)
            integers[:, :width] = feedback.rounded(groups.flatten(1)[:, :width], steps[:, :width], bits)
        values[rows] = pack_integers(integers.to(torch.int8), bits)
        return _energies(groups, integers.view_as(groups).mul_(best_scales))

    if feedback:
        energies = [fill(rows) for rows in chunks(len(weight), padded, _CHUNK_WITH_FEEDBACK)]
    else:
        energies = map_chunks(fill, chunks(len(weight), padded))
    return Rounded(Packed(values, scales, zeros=None, shape=tuple(weight.shape)), _relative_error(energies))


def _energies(exact: torch.Tensor, rounded: torch.Tensor) -> _Energies:
    """Compares some rows with their rounded values, which it overwrites."""
    return _Energies(weight=float(exact.norm()) ** 2, error=float(rounded.sub_(exact).norm()) ** 2)


def _relative_error(energies: Sequence[_Energies]) -> float:
    of_weight = sum(each.weight for each in energies)
    of_error = sum(each.error for each in energies)
    return (of_error / of_weight) ** 0.5 if of_weight else 0.0


def _float_rows(weight: torch.Tensor, rows: slice) -> torch.Tensor:
    """Copies some rows of a weight into a scratch matrix. A weight in a mapped file is not kept in memory."""
    stored = weight[rows]
    floats = scratch("weights", stored.shape).copy_(stored)
    release_pages(stored)
    return floats.flatten(1)


def _best_scales(groups: torch.Tensor, bits: int, importance: torch.Tensor | None) -> torch.Tensor:
    """Tries several roundings of each group, fits a scale to each, and keeps the one with the least error."""
    ones = torch.ones(groups.shape[-1], 1)

    def total(terms: torch.Tensor) -> torch.Tensor:
        # A matmul is faster for int4's short groups, and `sum` is more exact for int8's whole rows.
        return terms @ ones if bits == 4 else terms.sum(-1, keepdim=True)

    def weighted_in_place(terms: torch.Tensor) -> torch.Tensor:
        return terms if importance is None else terms.mul_(importance)

    low = groups.amin(-1, keepdim=True)
    high = groups.amax(-1, keepdim=True)
    # Int4's range is not symmetric, so its peak keeps its sign.
    peak = low.where(-low > high, high) if bits == 4 else high.maximum(-low)
    unit = torch.div(groups, peak.where(peak != 0, 1), out=scratch("unit", groups.shape))
    weighted_unit = unit
    if importance is not None:
        weighted_unit = torch.mul(unit, importance, out=scratch("weighted unit", groups.shape))
    best_fit = torch.zeros_like(peak)
    best_scale = torch.zeros_like(peak)
    is_better = torch.empty_like(peak)
    integers = scratch("integers", groups.shape)
    products = scratch("products", groups.shape)
    for target in _PEAK_TARGETS[bits]:
        torch.mul(unit, target, out=integers).round_().clamp_(*_RANGES[bits])
        overlap = total(torch.mul(integers, weighted_unit, out=products))
        if bits == 4:
            scale = overlap / total(weighted_in_place(integers.mul_(integers)))
            fit = overlap * scale
        else:
            scale = overlap / total(weighted_in_place(torch.mul(integers, integers, out=products)))
            # At 8 bits the error is below the rounding of `overlap * scale`, so it is computed directly.
            fit = 1 / total(weighted_in_place(integers.mul_(scale).sub_(unit).square_()))
        # `where` would take a branch that the processor cannot predict. The NaNs are of groups of zeros.
        torch.gt(fit.nan_to_num_(), best_fit, out=is_better)
        best_scale.lerp_(scale.nan_to_num_(), is_better)
        best_fit = fit.maximum(best_fit)
    scales = best_scale * peak
    # An fp16 graph holds the scales in fp16, and must represent the same weight.
    rounded_scales = scales.half().float()
    return rounded_scales.where(
        rounded_scales.isfinite() & (rounded_scales.abs() >= torch.finfo(torch.float16).tiny), scales
    )


class _ErrorFeedback:
    """Rounds one column at a time, and adjusts the later ones to make up for the error, as GPTQ does."""

    def __init__(self, moments: InputMoments) -> None:
        self._order = moments.energies.argsort(descending=True, stable=True)
        # Each step frees the matrix before it, which takes half a gigabyte for a layer with 8,192 inputs.
        matrix = moments.products / (float(moments.products.diagonal().mean()) or 1)
        matrix = matrix[self._order][:, self._order].double()
        matrix.diagonal().add_(_DAMPING)
        matrix = torch.linalg.cholesky(matrix)
        matrix = torch.cholesky_inverse(matrix)
        matrix = torch.linalg.cholesky(matrix, upper=True)
        matrix /= matrix.diagonal().clone()[:, None]
        self._shares = matrix.float().contiguous()

    def rounded(self, rows: torch.Tensor, steps: torch.Tensor, bits: int) -> torch.Tensor:
        columns = rows.T[self._order].contiguous()
        steps = steps.T[self._order].contiguous()
        integers = torch.empty_like(columns)
        for start in range(0, len(columns), _BLOCK):
            end = min(start + _BLOCK, len(columns))
            with single_threaded_operators():
                for column in range(start, end):
                    integers[column] = (columns[column] / steps[column]).round_().clamp_(*_RANGES[bits])
                    # From here on, the column holds its error.
                    columns[column] -= integers[column] * steps[column]
                    columns[column + 1 : end].addr_(
                        self._shares[column, column + 1 : end], columns[column], alpha=-1
                    )
            columns[end:] -= self._shares[start:end, end:].T @ columns[start:end]
        return integers[self._order.argsort()].T
