"""Fallback decompositions: operators written in terms of others, for a backend or a CPU that lacks them."""

from ptekit.exir_ext.forms import (  # noqa: F401
    functions,
    indexing,
    layers,
    ordering,
    padding,
    resizing,
    sampling,
    segments,
    special,
    vision,
    windows,
)
from ptekit.exir_ext.forms.table import FORMS

__all__ = ["FORMS"]
