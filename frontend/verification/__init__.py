"""`ptekit.verify`, which runs a file, compares it with eager PyTorch, and finds where the two diverge."""

from ptekit.frontend.verification.checking import verify
from ptekit.frontend.verification.findings import Verification

__all__ = ["Verification", "verify"]
