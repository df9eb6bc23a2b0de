"""Compares an int4 language model in float32 and in float16 with ExecuTorch's float16 export ("upstream")."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

from ptekit.benchmarks.driver_times import DRIVERS, milliseconds_by_driver
from ptekit.benchmarks.language_model import NAME, cost
from ptekit.benchmarks.precisions import print_row, static_cells
from ptekit.frontend.tasks.decoders.kl_divergence import kl_divergence
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME, real_runtime

Call = tuple[torch.Tensor, torch.Tensor]

_EXPORT = ("ptekit", "export", "--task", "text-generation", "--quantize", "int4", "--option", "group_size=64")
_PROMPT_TOKENS = 16
_TIMED_TOKENS = 3


def commands(model: Path) -> dict[str, tuple[object, ...]]:
    """Returns each exporter's command, up to the path of its output. All use groups of 64."""
    ours = (*_EXPORT, f"hf:{model}")
    return {
        "float32": (*ours, "-o"),
        "float16": (*ours, "--option", "force_fp16=true", "-o"),
        "upstream-float16": ("ptekit.benchmarks.executorch_decoder", "--fp16", "--group-size", 64, model),
    }


def calls_for(tokens: torch.Tensor) -> list[Call]:
    """Returns a call for the prompt, and then one for each later token."""
    later = [(tokens[:, at : at + 1], torch.tensor([at])) for at in range(_PROMPT_TOKENS, tokens.shape[1])]
    return [(tokens[:, :_PROMPT_TOKENS], torch.tensor([0])), *later]


def logits_of_file(path: Path, calls: Sequence[Call]) -> torch.Tensor:
    """Returns the real runtime's logits after each call."""
    return torch.cat([logits.view(1, -1) for (logits,) in real_runtime(path.read_bytes(), calls)])


@torch.no_grad()
def measure(arguments: argparse.Namespace, folder: Path) -> None:
    """Prints a row for each exporter."""
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    if arguments.layers:
        del model.model.layers[arguments.layers :]
        model.config.num_hidden_layers = arguments.layers
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    # The text is a chapter of Python's manual.
    tokens = torch.tensor([tokenizer.encode(topics["objects"])[: _PROMPT_TOKENS + arguments.tokens]])
    expected = model(tokens, use_cache=False).logits[0, _PROMPT_TOKENS - 1 :]
    calls = calls_for(tokens)

    logits = {}
    path = folder / "model.pte"
    for name in arguments.exporters:
        seconds = cost(path, *commands(folder)[name])["cpu_s"]
        logits[name] = logits_of_file(path, calls)
        from_model = f"{kl_divergence(expected, logits[name]):.3f}"
        # Only our two files have the same integers, so that they differ in their floats alone.
        has_twin = name == "float16" and "float32" in logits
        from_twin = f"{kl_divergence(logits['float32'], logits[name]):.1e}" if has_twin else ""
        times = milliseconds_by_driver(path, calls[: 1 + _TIMED_TOKENS]) if arguments.times else []
        print_row(name, f"{seconds:.0f}", *static_cells(path), from_model, from_twin, *times)


def main() -> None:
    exporters = list(commands(Path()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=NAME, help="a Llama on the hub or in a folder")
    parser.add_argument("--exporters", nargs="+", choices=exporters, default=exporters)
    parser.add_argument("--layers", type=int, help="keep only this many of the first layers")
    parser.add_argument("--tokens", type=int, default=16, help="how many single tokens follow the prompt")
    parser.add_argument(
        "--times", action=argparse.BooleanOptionalAction, default=True, help="time each driver"
    )
    arguments = parser.parse_args()
    if not HAS_VULKAN_RUNTIME:
        sys.exit("set PTEKIT_VULKAN_RUNTIME to the Vulkan runtime's shared library")
    header = ["File", "Export, CPU s", "Activation MB moved", "Scratch MB moved", "Calls", "File, MB"]
    header += ["KL from the model", "KL from our float32"]
    header += [f"{driver}, ms a token" for driver in DRIVERS if arguments.times]
    print_row(*header)
    print_row(*["---"] * len(header))
    with tempfile.TemporaryDirectory() as folder:
        measure(arguments, Path(folder))


if __name__ == "__main__":
    main()
