"""Reading and editing exported graphs, in the ATen and the edge dialect alike."""

from ptekit.exir_ext.graph.operators import arguments, aten_op
from ptekit.exir_ext.graph.programs import constants, outputs, user_inputs
from ptekit.exir_ext.graph.provenance import debug_handles, describe

__all__ = ["arguments", "aten_op", "constants", "debug_handles", "describe", "outputs", "user_inputs"]
