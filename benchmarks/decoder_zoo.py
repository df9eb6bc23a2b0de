"""Exports every causal language model of transformers, built small, and runs it on the Vulkan runtime."""

import argparse
import sys
import warnings
from collections import Counter
from typing import Any

import torch
import transformers

import ptekit
from ptekit.benchmarks.tally import finish
from ptekit.exir_ext.errors import UsageError, first_line
from ptekit.frontend.execution import tolerances
from ptekit.frontend.tasks.decoders.causal_checks import random_call
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.decoder_zoo import NAMES, VOCABULARY, small_decoder
from ptekit.tests.support.decoders import tokenizer
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME, real_runtime

RIGHT = "right, in one partition"
PARTLY_ON_THE_CPU = "right, but partly on the CPU"
REFUSED = "refused, with the cause"
NOT_LOWERED = "cannot be traced or lowered, with the line or the operator"
LEFT_OUT = "cannot be built small"
FAILS_TO_EXPORT = "ends in a traceback"
WRONG = "wrong, or fails at run time"
_CONTEXT = 144
# The pinned runtime's own GELU is the tanh form, whose error would hide others.
_OPTIONS = {"exact_gelu": True}

Call = tuple[torch.Tensor, torch.Tensor]


def _calls(chunk: int) -> list[Call]:
    """Returns a prompt, two tokens, a further chunk, a whole chunk and a token, and then a new text."""
    spans = (0, 7), (7, 1), (8, 1), (9, 6), (15, chunk), (15 + chunk, 1), (0, 3), (3, 1)
    return [random_call(VOCABULARY, position, count) for position, count in spans]


@torch.no_grad()
def _expected(model: Any, calls: list[Call]) -> list[torch.Tensor]:
    """Returns the last logits after each call, from the model with no cache on the whole text so far."""
    text: list[int] = []
    logits = []
    for tokens, position in calls:
        text = text[: int(position)] + tokens[0].tolist()
        logits.append(model(input_ids=torch.tensor([text]), use_cache=False).logits[:, -1])
    return logits


def _built(name: str) -> Any:
    model = small_decoder(name)
    if not _expected(model, _calls(1)[:1])[0].isfinite().all():
        raise ValueError("its logits are not finite")
    return model


def _chunk_of(lowered: ptekit.Lowered) -> int:
    """Returns the most tokens in a call, as an app would read it."""
    ((chunk,),) = real_runtime(lowered.buffer, [()], "get_max_seq_len")
    return chunk


def outcome_of(name: str) -> tuple[str, str]:
    """Returns a model's outcome, and its cause or the export's warnings."""
    try:
        model = _built(name)
    except Exception as error:
        return LEFT_OUT, first_line(error)
    try:
        lowered = ptekit.lower(
            model, task="text-generation", context=_CONTEXT, tokenizer=tokenizer(), options=_OPTIONS
        )
    except UsageError as error:
        return REFUSED, str(error)
    except ptekit.PtekitError as error:
        return NOT_LOWERED, str(error)
    except Exception as error:
        return FAILS_TO_EXPORT, str(error)
    calls = _calls(_chunk_of(lowered))
    try:
        assert_close(real_runtime(lowered.buffer, calls), _expected(model, calls), tolerances.FLOAT32)
    except (AssertionError, ptekit.PtekitError) as error:
        return WRONG, str(error)
    on_cpu = sorted({f"{item.operator}: {item.reason}" for item in lowered.report.cpu_operators})
    if on_cpu or len(lowered.report.partitions) != 1:
        return PARTLY_ON_THE_CPU, "; ".join(on_cpu)
    return RIGHT, "; ".join(lowered.report.warnings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="the model types to try")
    settings = parser.parse_args()
    if not HAS_VULKAN_RUNTIME:
        sys.exit("PTEKIT_VULKAN_RUNTIME is not set")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts: Counter[str] = Counter()
    for name in settings.names:
        outcome, cause = outcome_of(name)
        counts[outcome] += 1
        print(name, outcome, " ".join(cause.split())[:500], sep=" | ", flush=True)
    finish(counts, "Models", faults=(FAILS_TO_EXPORT, WRONG))


if __name__ == "__main__":
    main()
