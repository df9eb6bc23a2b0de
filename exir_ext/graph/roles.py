"""Marks what a call was a part of, where that still matters after the whole has been decomposed."""

from enum import Enum

from torch.fx import Node

from ptekit.exir_ext.graph.provenance import mark, marked

_ROLE = "ptekit_role"


class Role(Enum):
    # Its constants are mathematics and not trained weights, so they are never quantized or held in fp16.
    FOURIER_TRANSFORM = "a Fourier transform"
    # It keeps a divisor from being 0 with a number that is 0 in fp16.
    POLAR_FORM = "a complex number's magnitude or angle"
    # The layer's other steps use the same weights.
    RECURRENT_LAYER = "a recurrent layer"
    # It converts between a complex tensor and its parts, for a caller or a kernel that needs the whole.
    COMPLEX_BOUNDARY = "a conversion of complex numbers"


def assign_role(node: Node, role: Role) -> None:
    """Gives a call a role, which the calls that it is decomposed into inherit."""
    mark(node, _ROLE, role.value)


def has_role(node: Node, role: Role) -> bool:
    return marked(node, _ROLE) == role.value
