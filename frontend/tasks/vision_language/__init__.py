"""The parts of a model that reads images with text, as ExecuTorch's `MultimodalRunner` divides it."""
