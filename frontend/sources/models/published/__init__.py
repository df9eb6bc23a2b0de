"""Checkpoints that are more than a folder of floats: quantized folders, GGUF files and PEFT adapters.

Each loads as an ordinary transformers model with dequantized weights, so a task needs no code for it. It
also lists its quantized tensors, whose integers an export puts in the place of those weights.
"""
