"""Writes the project's own bundle: a few problems in each dtype, which cuda_baseline.py also times."""

import argparse
import copy
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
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
from ptekit.frontend.tasks.decoders.attention import OwnAttention
from ptekit.frontend.tasks.decoders.causal import downcast
from ptekit.frontend.tasks.decoders.references import Uncached
from ptekit.frontend.tasks.decoders.static_cache import StaticGenerator
from ptekit.tests.support.decoders import small, tokenizer
from ptekit.tests.support.models import Function, export, randn

TARGETS = "sm_80,sm_90"
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# This can be tight because the decoders' weights are exactly representable when quantized.
_QUANTIZED_TOLERANCE = 5e-2
_MAX_BUNDLE_BYTES = 60e6


@dataclass(frozen=True)
class Problem:
    """A model of the bundle, with what is needed to export it, check it and time it in PyTorch."""

    name: str
    # The model as PyTorch's users would run it.
    module: nn.Module
    # The inputs of each call.
    calls: Sequence[tuple[torch.Tensor, ...]]
    # The model that computes the samples' expected outputs.
    reference: nn.Module
    # Lowers the model. It takes the keywords of `ptekit.lower`.
    lower: Callable[..., ptekit.Lowered]
    tolerance: float | None = None


def problems(scale: int = 1) -> Iterator[Problem]:
    """Yields every problem. `scale` multiplies their sizes, and at 1 the bundle is easy to copy around."""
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
    yield _decoder(torch.bfloat16, None, scale, has_ring=True)


def _plain(
    name: str,
    dtype: torch.dtype,
    module: nn.Module,
    float32_calls: Sequence[Sequence[torch.Tensor]],
    dynamic: list[dict[int, int]] | None = None,
) -> Problem:
    """Returns a problem whose module is its own reference, with weights and inputs cast to `dtype`."""
    module = module.eval().to(dtype)
    calls = [tuple(x.to(dtype) for x in inputs) for inputs in float32_calls]
    return Problem(
        name=f"{name}-{dtype_name(dtype)}",
        module=module,
        calls=calls,
        reference=module,
        lower=lambda **settings: ptekit.lower(export(module, *calls[0], dynamic=dynamic), **settings),
    )


def _round_to_int4_grid(model: nn.Module, step: float) -> None:
    """Makes every weight matrix hold only multiples of `step`, from -8 to 7 times it."""
    for weight in model.parameters():
        if weight.dim() == 2:
            levels = (weight.data * 15).round().clamp(-7, 7)
            # With a -8 in every group of columns, the quantizer chooses `step` as the group's scale.
            levels = levels.index_fill(1, torch.arange(0, weight.shape[1], 16), -8)
            weight.data = levels * step


def _decoder(dtype: torch.dtype, quantize: str | None, scale: int, *, has_ring: bool = False) -> Problem:
    """Returns a small Llama that is called on a prompt, and then on one more token.

    With a ring, it has a sliding window, enough layers to be compiled only once, and a prompt that wraps.
    """
    sizes = {"hidden_size": 64 * scale, "intermediate_size": 192 * scale, "num_attention_heads": 4}
    if has_ring:
        model = small("mistral", **sizes, sliding_window=32, num_hidden_layers=4)
    else:
        model = small("llama", **sizes)
    _round_to_int4_grid(model, step=2.0 ** -(5 + scale.bit_length()))
    context = 256 * scale
    module = StaticGenerator(
        copy.deepcopy(model), context, OwnAttention("a baseline must use plain operators")
    )
    reference = Uncached(copy.deepcopy(model))
    downcast([module, reference], dtype)
    tokens = torch.randint(model.config.vocab_size, (1, 201), generator=torch.Generator().manual_seed(0))
    positions = (0, 100, 200, 201) if has_ring else (0, 100, 101)
    calls = [(tokens[:, start:stop], torch.tensor([start])) for start, stop in pairwise(positions)]
    task: dict[str, Any] = {
        "task": "text-generation",
        "context": context,
        "dtype": dtype,
        "quantize": quantize,
    }
    return Problem(
        name="decoder-ring" if has_ring else f"decoder-{quantize or dtype_name(dtype)}",
        module=module,
        calls=calls,
        reference=reference,
        lower=partial(ptekit.lower, model, tokenizer=tokenizer(), **task),
        tolerance=_QUANTIZED_TOLERANCE if quantize else None,
    )


def write(chosen: Sequence[Problem], folder: Path, targets: str = TARGETS) -> int:
    """Writes a bundle of the chosen problems, and returns its size in bytes.

    Inputs and outputs stay on the device, and are not checked, which would copy them to the host. So no copy
    is timed, and the bundle needs no CPU kernel.
    """
    require_free(folder)
    with tempfile.TemporaryDirectory(prefix="ptekit-") as scratch:
        trials = []
        for problem in chosen:
            path = Path(scratch, f"{problem.name}.pte")
            options = {"targets": targets, "check_inputs": False}
            lowered = problem.lower(backend="cuda", options=options, io="device", require_full=True)
            lowered.save(path)
            with torch.no_grad():
                pairs = [(inputs, problem.reference(*inputs)) for inputs in problem.calls]
            ptekit.save_samples(path.with_suffix(".samples.ptd"), {"forward": pairs})
            trials += trials_of(path, problem.tolerance)
        return write_bundle(trials, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outdir", type=Path, required=True)
    size = write(list(problems()), parser.parse_args().outdir)
    if size >= _MAX_BUNDLE_BYTES:
        raise SystemExit(f"the bundle has grown to {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
