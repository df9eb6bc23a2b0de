"""`ptekit conformance`, which checks a backend against its contract and against eager PyTorch."""
