"""Exports a language model to a file of over 2 GiB, runs it, and compares its logits with the model's."""

import tempfile
from pathlib import Path

import torch
import transformers

import ptekit
from ptekit.benchmarks.language_model import cost, write_random_llama

_LAYERS = 15
_PROMPT = [5, 900, 31_000, 128_000, 77]


@torch.no_grad()
def main() -> None:
    tokens = torch.tensor([_PROMPT])
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = Path(scratch, "checkpoint")
        path = Path(scratch, "large.pte")
        write_random_llama("1B", _LAYERS, checkpoint)
        flags = ("--task", "text-generation", "--quantize", "fp16", "--context", 32)
        print(cost(path, "ptekit", "export", f"hf:{checkpoint}", *flags, "-o"), flush=True)
        assert path.stat().st_size > 2**31
        with ptekit.load(path) as program:
            print("runs on", program.runs_on)
            after_prompt = program(tokens[:, :-1], torch.tensor([0]))
            after_token = program(tokens[:, -1:], torch.tensor([len(_PROMPT) - 1]))
        model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        expected = model(tokens).logits[0, -2:]
    difference = torch.cat([after_prompt, after_token]) - expected
    print(f"error {difference.abs().max() / expected.abs().max():.1e}")


if __name__ == "__main__":
    main()
