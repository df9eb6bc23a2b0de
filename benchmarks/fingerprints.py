"""Prints a hash of each of many programs. A refactor leaves every line as it was."""

import argparse
import hashlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import ptekit
from ptekit.backends.vulkan.tests import bounds_test, operators_test, random_programs
from ptekit.benchmarks import subjects
from ptekit.tests.support import decoders
from ptekit.tests.support.flows import FLOWS
from ptekit.tests.support.models import export, randn
from ptekit.tests.support.quantized import TiedDecoder, small_cnn, token_ids

# A label, and a function that makes the bytes to hash.
Case = tuple[str, Callable[[], bytes]]
# A label, a program, and the Vulkan options to lower it with.
Program = tuple[str, torch.export.ExportedProgram, Mapping[str, Any]]

_OPTIONS: list[dict[str, Any]] = [
    {},
    {"force_fp16": True},
    {"storage_type_override": "buffer", "exact_gelu": True},
    {"texture_limits": (4, 8, 8), "skip_memory_planning": True},
]
_PRECISIONS: list[dict[str, Any]] = [
    {},
    {"quantize": "int8"},
    {"quantize": "int4"},
    {"quantize": "fp16"},
    {"options": {"force_fp16": True}},
    {"quantize": "int4", "options": {"force_fp16": True, "targets": "adreno8"}},
]
_DECODERS: dict[str, dict[str, Any]] = {
    "llama": {"hidden_size": 64, "intermediate_size": 64, "tie_word_embeddings": True},
    "qwen2": {},
    "gemma3_text": {"head_dim": 8, "sliding_window": 5},
    "gpt2": {},
    "gptj": {"rotary_dim": 4},
}
# The standard flow is several times slower than `ptekit.lower`, so only one program in this many takes it.
_STANDARD_FLOW_INTERVAL = 23


def operators(_: int) -> Iterator[Case]:
    return _through_flows(_operator_programs())


def random(count: int) -> Iterator[Case]:
    cases = map(random_programs.random_case, range(count))
    return _through_flows(
        (f"seed {seed}", case.program, options)
        for seed, case in enumerate(cases)
        for options in (case.options, {"force_fp16": True})
    )


def models(_: int) -> Iterator[Case]:
    programs = ((name, torch.export.export(*subjects.load(name))) for name in subjects.NAMES)
    return _through_flows((name, program, options) for name, program in programs for options in _OPTIONS[:2])


def quantized(_: int) -> Iterator[Case]:
    for name, (model, inputs) in _small_models().items():
        for settings in _PRECISIONS:
            yield f"{name} {settings}", partial(_saved_bytes, model, inputs, **settings)
        calibrated = {"quantize": "int8", "calibration": [inputs], "options": {"activations": "int8"}}
        yield f"{name}, calibrated", partial(_saved_bytes, model, inputs, **calibrated)


def tasks(_: int) -> Iterator[Case]:
    for_task = partial(_saved_bytes, context=24, tokenizer=decoders.tokenizer())
    for family, config in _DECODERS.items():
        model = decoders.small(family, **config)
        for settings in _PRECISIONS if family == "llama" else _PRECISIONS[:2]:
            yield f"{family} {settings}", partial(for_task, model, task="text-generation", **settings)
    t5 = decoders.small("t5", transformers.AutoModelForSeq2SeqLM, d_kv=8, d_ff=48, num_decoder_layers=2)
    yield "t5", partial(for_task, t5, task="text2text-generation")
    bert = decoders.small("bert", transformers.AutoModel)
    yield "bert", partial(for_task, bert, task="feature-extraction")


def backends(_: int) -> Iterator[Case]:
    for backend in ("demo", "xnnpack", "cuda"):
        for name, (model, inputs) in _small_models().items():
            yield f"{name} on {backend}", partial(_saved_bytes, model, inputs, backend)
    llama = decoders.small("llama", **_DECODERS["llama"])
    chat = {"task": "text-generation", "context": 24, "tokenizer": decoders.tokenizer(), "quantize": "int8"}
    yield "llama on cuda", partial(_saved_bytes, llama, backend="cuda", **chat)


def _small_models() -> dict[str, tuple[torch.nn.Module, tuple[torch.Tensor]]]:
    return {"cnn": (small_cnn(), (randn(1, 3, 12, 12),)), "tied": (TiedDecoder(), (token_ids(50, 1, 5),))}


def _operator_programs() -> Iterator[Program]:
    cases: Mapping[str, Any] = operators_test.CASES
    for name, (model, *shapes) in cases.items():
        model = operators_test.as_module(model)
        inputs = [randn(*shape, seed=seed) for seed, shape in enumerate(shapes)]
        program = export(model, *inputs)
        yield from ((name, program, options) for options in _OPTIONS)
        yield f"{name}, dynamic", bounds_test.export_dynamic(model, inputs), {}
    for name, (model, shape, axes, _smaller) in operators_test.DYNAMIC_CASES.items():
        bounds = [{axis: shape[axis] for axis in axes}]
        program = export(operators_test.as_module(model), randn(*shape), dynamic=bounds)
        yield from ((f"{name}, below its bounds", program, options) for options in _OPTIONS[:2])


def _through_flows(programs: Iterator[Program]) -> Iterator[Case]:
    for number, (label, program, options) in enumerate(programs, start=1):
        for flow in FLOWS if number % _STANDARD_FLOW_INTERVAL == 0 else FLOWS[:1]:
            yield f"{label} {flow.__name__} {options}", partial(_bytes_through, flow, program, options)


def _bytes_through(flow: Any, program: torch.export.ExportedProgram, options: Mapping[str, Any]) -> bytes:
    buffer, _report = flow(program, **options)
    return buffer


def _saved_bytes(*arguments: Any, **settings: Any) -> bytes:
    """Returns the contents of every file that an export saves."""
    with tempfile.TemporaryDirectory() as folder:
        paths = ptekit.lower(*arguments, **settings).save(Path(folder, "model.pte"))
        return b"".join(path.read_bytes() for path in paths)


def fingerprint(make_bytes: Callable[[], bytes]) -> str:
    try:
        return hashlib.sha256(make_bytes()).hexdigest()[:16]
    except ptekit.PtekitError:
        return "refused"


def main() -> None:
    groups = {group.__name__: group for group in (operators, random, models, quantized, tasks, backends)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=groups, action="append", help="a group of programs; may repeat")
    parser.add_argument("--seeds", type=int, default=400, help="how many random programs")
    settings = parser.parse_args()
    for name in settings.only or groups:
        for label, make_bytes in groups[name](settings.seeds):
            print(fingerprint(make_bytes), label, flush=True)


if __name__ == "__main__":
    main()
