"""`ptekit.verify`: runs a file, compares it with eager PyTorch, and finds where they part."""

from ptekit.frontend.verification.checking import verify
from ptekit.frontend.verification.findings import Verification

__all__ = ["Verification", "verify"]
