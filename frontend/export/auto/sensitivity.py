"""Estimates what each rounding alone would lose, from one backward pass for each sample.

A small error `d` in the outputs loses `d.H.d / 2`, where `H` is the Hessian of the loss. That is the mean of
`(v.d)**2 / 2` over random directions `v` whose covariance is `H`. The gradient of `v.outputs` gives `v.d` for
an error in any weight or activation. The errors of different channels are taken to be independent.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.chunks import chunks
from ptekit.exir_ext.encodings.grid import Grid
from ptekit.exir_ext.encodings.layers import Layer, LayerKind
from ptekit.exir_ext.encodings.operators import rounded_to_grid
from ptekit.exir_ext.encodings.packed import Packed, transposed_if
from ptekit.exir_ext.encodings.precisions import Precisions
from ptekit.exir_ext.quantization.compress import Quantizer
from ptekit.exir_ext.quantization.matching import Sample
from ptekit.frontend.export.auto.objective import Objective
from ptekit.frontend.export.auto.simulation import Simulation, trackable, with_rows_in_int8

# No rounding is taken to lose less than this share of its squared relative error. That still ranks those
# which have no gradient, as before an argmax.
_LEAST_SENSITIVITY = 1e-6
_INT8_SQUARED_ERROR = 1e-4


class Sensitivities:
    """The gradients of a float model on some samples. `grids` has the tensors that may be rounded."""

    @torch.enable_grad()
    def __init__(
        self,
        quantizer: Quantizer,
        grids: Mapping[Node, Grid],
        objective: Objective,
        cases: Sequence[tuple[str, Sample]],
        may_round_inputs: bool,
    ) -> None:
        self._grids = grids
        # The tensors whose loss is known.
        self.rounded = grids.keys()
        self._activation_losses: dict[Node, float] = defaultdict(float)
        self._rows = [trackable(uses[0].rows).detach().float().requires_grad_() for uses in quantizer.weights]
        self._layers = {
            use.layer.weight: (use.layer, rows)
            for uses, rows in zip(quantizer.weights, self._rows, strict=True)
            for use in uses
        }
        # The linear layers whose input may be rounded row by row, and the latest value of each such input.
        self._linear_layers = {
            layer.call: layer
            for layer, _ in self._layers.values()
            if may_round_inputs and layer.kind is LayerKind.LINEAR
        }
        self._inputs: dict[Node, Any] = {layer.input: None for layer in self._linear_layers.values()}
        self._input_losses: dict[Node, float] = defaultdict(float)
        generator = torch.Generator().manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            simulation = Simulation(quantizer.methods, Precisions(), objective.positions, self._track)
            sessions = simulation.sessions(objective.keeps_state)
            for number, (method, sample) in enumerate(cases, start=1):
                announce(f"finding the sensitive layers, on call {number} of {len(cases)}")
                # An operator may have no gradient.
                with suppress(RuntimeError):
                    results = tree_leaves(objective.script(next(sessions), method, sample, None))
                    outputs = [x for x in results if torch.is_tensor(x) and x.requires_grad]
                    # The directions are independent, so a weight's gradients may be summed before squaring.
                    directions = [objective.probe(x, generator) / math.sqrt(2 * len(cases)) for x in outputs]
                    torch.autograd.backward(outputs, directions)

    def of_activation(self, tensor: Node) -> float:
        """Returns the loss of rounding a tensor to its grid."""
        return self._activation_losses[tensor] + _LEAST_SENSITIVITY * _INT8_SQUARED_ERROR

    def of_input(self, layer: Layer) -> float:
        """Returns the loss of rounding each row of a linear layer's input to int8."""
        return self._input_losses[layer.call]

    @torch.no_grad()
    def of_weight(self, number: int, packed: Packed) -> float:
        """Returns the loss of storing one of the quantizer's weights like this."""
        rows = self._rows[number]
        loss = 0.0
        error_energy = 0.0
        for part in chunks(len(rows), rows[0].numel()):
            error = packed.rows(part.start, part.stop).decode() - rows[part]
            error_energy += _energy(error)
            if rows.grad is not None:
                loss += _energy((error * rows.grad[part]).flatten(1).sum(1))
        return loss + _LEAST_SENSITIVITY * error_energy / (_energy(rows) or 1)

    def _track(self, node: Node, value: Any) -> Any:
        if node in self._layers:
            layer, rows = self._layers[node]
            return transposed_if(layer.is_transposed, rows).to(value.dtype)
        if node in self._inputs:
            self._inputs[node] = value.detach()
        if node in self._linear_layers:
            self._track_input(self._linear_layers[node], value)
        if node not in self._grids:
            return value
        exact = value.detach()

        def add_loss(gradient: torch.Tensor) -> None:
            effects = gradient * (rounded_to_grid(exact, *self._grids[node]) - exact)
            # A flat part of an image has the same error in every pixel.
            self._activation_losses[node] += _energy(effects.sum((2, 3)) if effects.dim() == 4 else effects)

        tracked = value.view_as(value) if value.requires_grad else value.detach().requires_grad_()
        tracked.register_hook(add_loss)
        return tracked

    def _track_input(self, layer: Layer, result: torch.Tensor) -> None:
        """Uses the gradient of the layer's result, since that of its input has other users' shares too."""
        exact = self._inputs[layer.input].float()
        _, rows = self._layers[layer.weight]

        def add_loss(gradient: torch.Tensor) -> None:
            error = (with_rows_in_int8(exact) - exact) @ rows.detach().T
            self._input_losses[layer.call] += _energy(gradient * error)

        result.register_hook(add_loss)


def _energy(x: torch.Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).norm()) ** 2
