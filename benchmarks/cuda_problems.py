"""The project's own bundle: a few problems in each dtype, which the baseline times in PyTorch too."""

import argparse
import copy
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import ptekit
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.frontend.bundling.trials import trials_of
from ptekit.frontend.bundling.writing import write_bundle
from ptekit.frontend.files import require_free
from ptekit.frontend.tasks.decoders.causal import Uncached, downcast
from ptekit.frontend.tasks.decoders.static_cache import StaticGenerator
from ptekit.tests.support.decoders import small, tokenizer
from ptekit.tests.support.models import Function, export, randn

TARGETS = "sm_80,sm_90"
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# The decoders' weights lose nothing to quantization.
_QUANTIZED_TOLERANCE = 5e-2
_LARGEST_BYTES = 60e6


@dataclass(frozen=True)
class Problem:
    name: str
    # As PyTorch's users would run it, and the inputs of each call.
    module: nn.Module
    calls: Sequence[tuple[torch.Tensor, ...]]
    # What gives the samples' outputs.
    oracle: nn.Module
    lower: Callable[..., ptekit.Lowered]
    tolerance: float | None = None


def problems(scale: int = 1) -> Iterator[Problem]:
    """At a scale of 1, their data is small enough to carry."""
    for dtype in _DTYPES:
        torch.manual_seed(0)
        width = 256 * scale
        heads = [randn(1, 4 * scale, width, 64, seed=seed) for seed in range(3)]
        block = nn.Sequential(nn.LayerNorm(width // 2), nn.Linear(width // 2, width // 2), nn.GELU())
        yield _plain("product", dtype, nn.Linear(width, width * 3 // 2), [[randn(width, width)]])
        yield _plain(
            "convolution", dtype, nn.Conv2d(32 * scale, 64 * scale, 3), [[randn(scale, 32 * scale, 40, 40)]]
        )
        yield _plain(
            "attention", dtype, Function(partial(F.scaled_dot_product_attention, is_causal=True)), [heads]
        )
        rows = [[randn(count, width // 2)] for count in (77 * scale, 1, width)]
        yield _plain("dynamic", dtype, block, rows, dynamic=[{0: width}])
        yield _decoder(dtype, None, scale)
    yield from (_decoder(torch.bfloat16, quantize, scale) for quantize in ("int8", "int4"))


def _plain(name: str, dtype: torch.dtype, module: nn.Module, given: Any, dynamic: Any = None) -> Problem:
    module, calls = module.eval().to(dtype), [tuple(x.to(dtype) for x in inputs) for inputs in given]
    return Problem(
        f"{name}-{dtype_name(dtype)}",
        *(module, calls, module),
        lambda **settings: ptekit.lower(export(module, *calls[0], dynamic=dynamic), **settings),
    )


def _decoder(dtype: torch.dtype, quantize: str | None, scale: int) -> Problem:
    """A prompt, then a token."""
    sizes = {"hidden_size": 64 * scale, "intermediate_size": 192 * scale, "num_attention_heads": 4}
    model, context = small("llama", **sizes), 256 * scale
    for weight in (weight for weight in model.parameters() if weight.dim() == 2):
        steps = (weight.data * 15).round().clamp(-7, 7)
        weight.data = steps.index_fill(1, torch.arange(0, weight.shape[1], 16), -8) / 2 ** (
            5 + scale.bit_length()
        )
    module, oracle = StaticGenerator(copy.deepcopy(model), context), Uncached(copy.deepcopy(model))
    downcast([module, oracle], dtype)
    tokens = torch.randint(model.config.vocab_size, (1, 101), generator=torch.Generator().manual_seed(0))
    calls = [(tokens[:, :100], torch.tensor([0])), (tokens[:, 100:], torch.tensor([100]))]
    task: dict[str, Any] = {
        "task": "text-generation",
        "context": context,
        "dtype": dtype,
        "quantize": quantize,
    }
    return Problem(
        f"decoder-{quantize or dtype_name(dtype)}",
        *(module, calls, oracle),
        partial(ptekit.lower, model, tokenizer=tokenizer(), **task),
        _QUANTIZED_TOLERANCE if quantize else None,
    )


def write(chosen: Sequence[Problem], folder: Path, targets: str = TARGETS) -> int:
    """Tensors stay on the device, so no copy is timed, and no CPU kernel is carried. Returns the bytes."""
    require_free(folder)
    with tempfile.TemporaryDirectory(prefix="ptekit-") as scratch:
        trials = []
        for problem in chosen:
            path = Path(scratch, f"{problem.name}.pte")
            problem.lower(backend="cuda", options={"targets": targets}, io="device", require_full=True).save(
                path
            )
            with torch.no_grad():
                pairs = [(inputs, problem.oracle(*inputs)) for inputs in problem.calls]
            ptekit.save_samples(path.with_suffix(".samples.ptd"), {"forward": pairs})
            trials += trials_of(path, problem.tolerance)
        return write_bundle(trials, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outdir", type=Path, required=True)
    size = write(list(problems()), parser.parse_args().outdir)
    if size >= _LARGEST_BYTES:
        raise SystemExit(f"the bundle has grown to {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
