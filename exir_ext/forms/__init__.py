"""Fallback decompositions: operators written in terms of others, for a backend or a CPU that lacks them."""

from ptekit.exir_ext.forms import functions, indexing, ordering, padding, windows  # noqa: F401
from ptekit.exir_ext.forms.table import FORMS

__all__ = ["FORMS"]
