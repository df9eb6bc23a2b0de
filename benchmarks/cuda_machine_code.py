"""Checks CUDA machine code for tensor-core instructions and wide loads. It exits with 1 if any is lacking.

It reads the files that it is given, or else compiles a small language model's layers for every target.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import ptekit
from ptekit.backends.cuda.payload.machine_code import examine
from ptekit.backends.cuda.targets import TARGETS
from ptekit.exir_ext.decoder_operators import attend
from ptekit.tests.support.models import export, randn

_WIDTH = 576


class Layers(nn.Module):
    """Each kind of tiled call, with each encoding of a weight."""

    def __init__(self) -> None:
        super().__init__()
        self.plain = nn.Linear(_WIDTH, 1536)
        self.int8 = nn.Linear(_WIDTH, 1536)
        self.int4 = nn.Linear(_WIDTH, 1536)
        self.convolution = nn.Conv2d(32, 32, 3)

    def forward(
        self, row: torch.Tensor, rows: torch.Tensor, heads: torch.Tensor, position: torch.Tensor
    ) -> list[torch.Tensor]:
        by_head = heads.transpose(1, 2)
        return [
            *(layer(x) for layer in (self.plain, self.int8, self.int4) for x in (row, rows)),
            self.convolution(rows.view(1, 32, 48, 48)),
            F.scaled_dot_product_attention(by_head, by_head, by_head),
            attend(row.view(1, 1, 9, 64), heads, heads, position, 1, True, 0.125, 0, 0.0, None),
        ]


def compiled_layers(targets: str, folder: Path) -> Path:
    # Every target has float16.
    floats = (randn(1, _WIDTH).half(), randn(128, _WIDTH).half(), randn(1, 256, 3, 64).half())
    program = export(Layers().eval().half(), *floats, torch.tensor([4]))
    options = {"targets": targets, "module_encodings": "int8:int8,plain:float32,convolution:float32"}
    return ptekit.lower(program, backend="cuda", quantize="int4", options=options).save(
        folder / "layers.pte"
    )[0]


def print_table(programs: Iterable[Path]) -> int:
    """Prints a row for each tiled kernel and target, and returns the number of faults."""
    faults = 0
    print("| Target | Call | Tensor cores | Bits in a load of weights | Fault |\n|---|---|---|---|---|")
    for program in programs:
        for kernel in examine(program):
            opcodes = ", ".join(kernel.tensor_core_opcodes)
            bits = ", ".join(map(str, sorted(set(kernel.weight_load_bits))))
            print(f"| sm_{kernel.sm} | {kernel.signature} | {opcodes} | {bits} | {kernel.fault or ''} |")
            faults += kernel.fault is not None
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", type=Path, help="absolute paths of .pte files")
    parser.add_argument("--targets", default=",".join(map(str, TARGETS)))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        faults = print_table(arguments.programs or [compiled_layers(arguments.targets, Path(folder))])
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main()
