"""Writes a checkpoint with a Llama's shapes and random bfloat16 weights, in a shard for each layer."""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path

import safetensors.torch
import torch
import transformers

_COMMON = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {
    "1B": {**_COMMON, "hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True},
    "8B": {**_COMMON, "hidden_size": 4096, "intermediate_size": 14336},
}
_STANDARD_DEVIATION = 0.02
# The weights repeat this many random numbers, which is a prime so that no two rows are alike.
_PERIOD = 16_777_213


def write_checkpoint(shapes: str, layers: int, folder: Path) -> None:
    config = transformers.LlamaConfig(
        num_hidden_layers=layers, architectures=["LlamaForCausalLM"], dtype="bfloat16", **SHAPES[shapes]
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    shards: dict[str, dict[str, torch.Size]] = defaultdict(dict)
    for name, weight in model.named_parameters():
        layer = re.search(r"layers\.\d+", name)
        shards[f"model-{layer[0] if layer else name}.safetensors"][name] = weight.shape
    torch.manual_seed(0)
    numbers = (torch.randn(_PERIOD) * _STANDARD_DEVIATION).bfloat16()

    def random(shape: torch.Size) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        shifted = numbers.roll(int(torch.randint(_PERIOD, ())))
        return shifted.repeat(shape.numel() // _PERIOD + 1)[: shape.numel()].view(shape)

    for file, weights in shards.items():
        safetensors.torch.save_file({name: random(shape) for name, shape in weights.items()}, folder / file)
    index = {
        "metadata": {"total_parameters": model.num_parameters()},
        "weight_map": {name: file for file, weights in shards.items() for name in weights},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


if __name__ == "__main__":
    write_checkpoint(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
