"""Times CUDA exports at full size: with an empty cache, then with other weights, each in a new process."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import TYPE_CHECKING, Any
from unittest import mock

if TYPE_CHECKING:
    from torch.export import ExportedProgram

DECODER = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = (
    "llama",
    "timm:resnet18.a1_in1k",
    "hf:sentence-transformers/all-MiniLM-L6-v2",
    "hf:distilbert/distilgpt2",
    DECODER,
    "depth",
)
_DEPTHS = (4, 16, 64)


def traced(name: str, *, pretrained: bool) -> "ExportedProgram":
    import torch

    from ptekit.frontend.sources.models.loading import load_model

    if name != "llama":
        model = load_model(name, pretrained=pretrained)
        return torch.export.export(model.source, model.example_inputs)  # type: ignore[arg-type]
    from transformers import LlamaConfig, LlamaForCausalLM

    # This Llama is never pretrained, so the seed is what gives it other weights.
    torch.manual_seed(1 if pretrained else 0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=512, num_hidden_layers=2, use_cache=False, **sizes))
    return torch.export.export(llama.eval(), (torch.ones(1, 16, dtype=torch.int64),), {"return_dict": False})


def measure(name: str, *, pretrained: bool) -> dict[str, float]:
    """Lowers a model in this process, and returns the time and the kernels' statistics."""
    from ptekit import lower
    from ptekit.backends.cuda.payload.manifest import Manifest
    from ptekit.tests.support.executorch_reader import named_blobs, parse_pte

    program = traced(name, pretrained=pretrained)
    start = time.perf_counter()
    lowered = lower(program, backend="cuda")
    seconds = time.perf_counter() - start
    manifests = map(Manifest.of, named_blobs(parse_pte(lowered.buffer).named_data).values())
    kernels = [kernel for manifest in manifests if manifest for kernel in manifest.kernels]
    return {
        "seconds": seconds,
        "partitions": len(lowered.report.partitions),
        "on the CPU": len(lowered.report.cpu_operators),
        "kernels": len(kernels),
        "most registers": max(kernel.registers for kernel in kernels),
        "that spill": sum(kernel.spilled_bytes > 0 for kernel in kernels),
    }


def in_new_process(name: str, cache: str, *flags: str) -> dict[str, float]:
    """Runs `measure` in a new process, with `cache` as the folder of the compilation cache."""
    command = [sys.executable, __file__, name, "--child", *flags]
    done = subprocess.run(
        command, env=os.environ | {"PTEKIT_CUDA_CACHE": cache}, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def decoder_command(cache: str, *flags: str) -> str:
    """Times the whole export command with its imports and tracing. Returns a summary."""
    from ptekit.backends.cuda.payload.manifest import Manifest
    from ptekit.exir_ext.pte.files import PteFile

    path = os.path.join(cache, "decoder.pte")
    task = ("--task=text-generation", "--backend=cuda", "--dtype=bf16")
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "ptekit", "export", DECODER, *task, *flags, "--require-full", "-o", path],
        env=os.environ | {"PTEKIT_CUDA_CACHE": cache},
        check=True,
        capture_output=True,
    )
    seconds = time.perf_counter() - start
    (manifest,) = filter(None, map(Manifest.of, PteFile.open(path).named_data.values()))
    kernels = manifest.kernels
    return (
        f"{seconds:.0f} s, kernels: {len(kernels)}, "
        f"launches for a prompt: {sum(kernel.launches for kernel in kernels)}, "
        f"for a token: {sum(kernel.token_launches for kernel in kernels)}, "
        f"a token's bytes over the least: {manifest.token_bytes / manifest.least_token_bytes:.3f}, "
        f"most registers: {max(kernel.registers for kernel in kernels)}, "
        f"that spill: {sum(kernel.spilled_bytes > 0 for kernel in kernels)}, "
        f"weights and KV cache: {os.path.getsize(path.replace('.pte', '.ptd')) / 1e6:.0f} MB"
    )


def measure_depth(layers: int) -> dict[str, float]:
    """Exports a narrow Llama in this process, and returns the seconds in all and in the compilers."""
    from ptekit import lower
    from ptekit.backends.cuda import backend
    from ptekit.tests.support.decoders import small, tokenizer

    model = small("llama", num_hidden_layers=layers)
    compile_libraries = backend.compile_libraries
    seconds = {}

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        libraries = compile_libraries(*arguments)
        seconds["compiling"] = time.perf_counter() - start
        return libraries

    start = time.perf_counter()
    with mock.patch.object(backend, "compile_libraries", timed):
        lower(model, task="text-generation", context=256, tokenizer=tokenizer(), backend="cuda")
    return seconds | {"in all": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--random-weights", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--layers", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.layers:
        print(json.dumps(measure_depth(arguments.layers)))
        return
    if arguments.child:
        print(json.dumps(measure(arguments.models[0], pretrained=not arguments.random_weights)))
        return
    for name in arguments.models:
        if name == "depth":
            for layers in _DEPTHS:
                seconds = in_new_process(name, "off", f"--layers={layers}")
                print(f"{layers} layers:", ", ".join(f"{s:.1f} s {what}" for what, s in seconds.items()))
            continue
        if name == DECODER:
            for flags in ([], ["--quantize=int8"], ["--quantize=int4"]):
                with tempfile.TemporaryDirectory() as cache:
                    print(name, *flags, "cold", decoder_command(cache, *flags), flush=True)
            continue
        with tempfile.TemporaryDirectory() as cache:
            figures = in_new_process(name, cache)
            cold = figures.pop("seconds")
            warm = in_new_process(name, cache, "--random-weights")["seconds"]
        counts = ", ".join(f"{what}: {count}" for what, count in figures.items())
        print(f"{name}: cold {cold:.1f} s, warm {warm:.1f} s ({warm / cold:.2f}), {counts}", flush=True)


if __name__ == "__main__":
    main()
