"""`ptekit.inspect`: what a `.pte` holds, read without running any of it."""

from ptekit.frontend.inspection.findings import Inspection
from ptekit.frontend.inspection.reading import inspect

__all__ = ["Inspection", "inspect"]
