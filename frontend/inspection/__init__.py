"""`ptekit.inspect`, which reads what a `.pte` file holds without running any of it."""

from ptekit.frontend.inspection.reading import inspect
from ptekit.frontend.inspection.result import Inspection

__all__ = ["Inspection", "inspect"]
