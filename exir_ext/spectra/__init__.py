"""Complex arithmetic and Fourier transforms in real numbers, as `split_complex_numbers` writes them."""

from ptekit.exir_ext.spectra import arithmetic, fourier, short_time  # noqa: F401
from ptekit.exir_ext.spectra.table import RULES

__all__ = ["RULES"]
