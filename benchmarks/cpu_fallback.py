"""Times quantized files against the float32 one on XNNPACK, in turns, by CPU time on one thread."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any

import skimage.data
import timm
import torch
import torch.nn.functional as F
from executorch.extension.pybindings import portable_lib

import ptekit
from ptekit.benchmarks.quantization import Calls, passages
from ptekit.exir_ext.timing import ratio
from ptekit.tests.support import pretrained
from ptekit.tests.support.models import export

# A model, the calls that calibrate it, and other calls that judge it.
Subject = tuple[torch.nn.Module, Calls, Calls]


def _photos(*names: str) -> Calls:
    def normalized(name: str) -> torch.Tensor:
        pixels = torch.from_numpy(getattr(skimage.data, name)()).float() / 255
        channels = pixels.permute(2, 0, 1) if pixels.dim() == 3 else pixels.expand(3, -1, -1)
        return (
            F.interpolate(channels[None], 224, mode="bilinear", antialias=True).contiguous() - 0.45
        ) / 0.225

    return [(normalized(name),) for name in names]


def _classifier(name: str) -> Subject:
    calibration = _photos("astronaut", "rocket", "immunohistochemistry", "camera", "coins", "grass")
    return timm.create_model(name, pretrained=True).eval(), calibration, _photos("chelsea", "coffee")


def _text_model(name: str, tokens: int) -> Subject:
    def calls(topic: str, count: int) -> Calls:
        return [(ids[:, :tokens],) for (ids,) in passages(name, topic, count)]

    return pretrained.text_model(name), calls("specialnames", 8), calls("execmodel", 2)


SUBJECTS: dict[str, Callable[[], Subject]] = {
    "resnet18": lambda: _classifier("resnet18.a1_in1k"),
    "resnet50": lambda: _classifier("resnet50.a1_in1k"),
    "minilm-64-tokens": lambda: _text_model(pretrained.TEXT[0], 64),
    "minilm-4-tokens": lambda: _text_model(pretrained.TEXT[0], 4),
}
SCHEMES = ("float32", "int8", "int4", "static-int8")


def _keywords(scheme: str, calibration: Calls) -> dict[str, Any]:
    if scheme == "static-int8":
        options = {"activations": "int8", "error_feedback": False}
        return {"quantize": "int8", "calibration": calibration, "options": options}
    return {} if scheme == "float32" else {"quantize": scheme}


@torch.no_grad()
def rows(name: str, schemes: Sequence[str], turns: int) -> Iterator[str]:
    """Yields a table row for float32 and for each scheme."""
    model, calibration, calls = SUBJECTS[name]()
    program = export(model, *calls[0])
    files = {
        scheme: bytes(ptekit.lower(program, backend="xnnpack", **_keywords(scheme, calibration)).buffer)
        for scheme in dict.fromkeys(("float32", *schemes))
    }
    loaded = {scheme: portable_lib._load_for_executorch_from_buffer(file) for scheme, file in files.items()}
    cosines = {
        scheme: min(
            float(F.cosine_similarity(module.forward(x)[0].flatten(), model(*x).flatten(), 0)) for x in calls
        )
        for scheme, module in loaded.items()
    }
    seconds: dict[str, list[float]] = {scheme: [] for scheme in loaded}
    for _ in range(turns):
        for scheme, module in loaded.items():
            start = time.process_time()
            module.forward(calls[0])
            seconds[scheme].append(time.process_time() - start)
    for scheme, times in seconds.items():
        share, doubt = ratio(times, seconds["float32"])
        timing = f"{statistics.median(times) * 1e3:.1f} | {share:.2f} ± {doubt:.0%}"
        yield f"| {name} | {scheme} | {timing} | {len(files[scheme]) / 1e6:.1f} | {cosines[scheme]:.4f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=SUBJECTS, help="may repeat; all by default")
    parser.add_argument("--scheme", action="append", choices=SCHEMES, help="may repeat; all by default")
    parser.add_argument("--turns", type=int, default=15)
    arguments = parser.parse_args()
    # This registers the kernels that look up quantized embeddings.
    import_module("executorch.kernels.quantized")
    torch.set_num_threads(1)
    portable_lib._unsafe_reset_threadpool(1)
    print("| Model | Scheme | CPU ms | ÷ float32 | File, MB | Least cosine |\n|---|---|---|---|---|---|")
    for name in arguments.model or SUBJECTS:
        for row in rows(name, arguments.scheme or SCHEMES, arguments.turns):
            print(row, flush=True)


if __name__ == "__main__":
    main()
