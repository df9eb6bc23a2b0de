"""Gives an integer-only backend the ranges, quantization parameters and integer weights of a program."""

from ptekit.exir_ext.encodings.call_grids import CallGrids, grids_of
from ptekit.exir_ext.encodings.grid import Grid, grid_of
from ptekit.exir_ext.encodings.int8_costs import Int8Call, activations_of
from ptekit.exir_ext.encodings.operators import is_quantized_weight, round_to_grid
from ptekit.exir_ext.int8.arithmetic import fixed_point, rescaled
from ptekit.exir_ext.int8.layers import Int8Layer, Int8Weights
from ptekit.exir_ext.int8.ranges import activation_ranges
from ptekit.exir_ext.payload_facts import INT8_ARITHMETIC
from ptekit.exir_ext.transforms.conv_clamp import CLAMPS, clamp_bounds

__all__ = [
    "CLAMPS",
    "INT8_ARITHMETIC",
    "CallGrids",
    "Grid",
    "Int8Call",
    "Int8Layer",
    "Int8Weights",
    "activation_ranges",
    "activations_of",
    "clamp_bounds",
    "fixed_point",
    "grid_of",
    "grids_of",
    "is_quantized_weight",
    "rescaled",
    "round_to_grid",
]
