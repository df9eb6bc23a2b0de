"""Writes MulFloat.pte and MulDouble.pte, which run on the CPU, and Scale.pte, with a custom operator."""

import argparse
from pathlib import Path

import torch

import ptekit
from ptekit.tests.support.models import Function

library = torch.library.Library("example", "DEF")
library.define("scale(Tensor x, float factor, int[] offsets, Tensor? bias) -> Tensor")
library.define(
    "scale.out(Tensor x, float factor, int[] offsets, Tensor? bias, *, Tensor(a!) out) -> Tensor(a!)"
)
library.impl("scale", lambda x, factor, offsets, bias: x * factor + sum(offsets), "CompositeExplicitAutograd")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outdir", type=Path, required=True)
    outdir = parser.parse_args().outdir
    models = {
        "MulFloat": (lambda x: x * x, torch.float32),
        "MulDouble": (lambda x: x * x, torch.float64),
        "Scale": (lambda x: torch.ops.example.scale(x, 0.5, [10, 20], None), torch.float32),
    }
    kernels = [Path(__file__).with_name("functions.yaml")]
    for name, (function, dtype) in models.items():
        inputs = (torch.ones(2, 2, dtype=dtype),)
        lowered = ptekit.lower(Function(function), inputs, backend="demo", kernel_yaml=kernels)
        lowered.save(outdir / f"{name}.pte")


if __name__ == "__main__":
    main()
