"""Exports a model for each task, and compares what `ptekit run` gives with the model's own library.

The photos are scikit-image's, and the speech is eSpeak's. A Vulkan file runs on the real runtime.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import skimage.data
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder

from ptekit.frontend.sources.inputs.audio import read_mono
from ptekit.tests.support import image_models
from ptekit.tests.support.commands import result_of
from ptekit.tests.support.runners import HAS_VULKAN_RUNTIME

_SPEECH = "automatic-speech-recognition"
_RATE = 16_000
_PHOTO = "astronaut.png"
_SHORT_RECORDING = "short.wav"
_LONG_RECORDING = "long.wav"
_ARRAYS = "result.npz"
_REPLY_TOKENS = 12
_REVIEW = "The plot is thin, but the two leads make it a pleasure to watch."
_QUESTION = "Where did Marie Curie study?"
_PASSAGES = (
    "Marie Curie left Warsaw in 1891, and studied physics at the University of Paris.",
    "The Nobel Prize in Physics is awarded each year in Stockholm.",
    "Pierre Curie studied the magnetism of crystals.",
)
# These are the first of the Harvard sentences, which are phonetically balanced.
_SENTENCES = (
    "The birch canoe slid on the smooth planks.",
    "Glue the sheet to the dark blue background.",
    "It's easy to tell the depth of a well.",
    "These days a chicken leg is a rare dish.",
    "Rice is often served in round bowls.",
    "The juice of lemons makes fine punch.",
    "The box was thrown beside the parked truck.",
    "The hogs were fed chopped corn and garbage.",
    "Four hours of steady work faced us.",
    "A large size in stockings is hard to sell.",
    "The boy was there when the sun rose.",
    "A rod is used to catch pink salmon.",
    "The source of the huge river is the clear spring.",
    "Kick the ball straight and follow through.",
)


class Answer(NamedTuple):
    """What must be equal, such as labels or a text, and the numbers whose difference is measured."""

    decisions: Any
    numbers: Any = ()


class Answers(NamedTuple):
    ours: Answer
    theirs: Answer


@dataclass(frozen=True)
class Case:
    """A model to export. `compare` takes its name and the file, and runs both."""

    task: str
    model: str
    compare: Callable[[str, Path], Answers]
    flags: Sequence[str] = ()


def _scored(records: Sequence[dict[str, Any]], *keys: str) -> Answer:
    decisions = [[record[key] for key in keys] for record in records]
    return Answer(decisions, [float(record["score"]) for record in records])


def _photo_labels(model: str, program: Path) -> Answers:
    theirs = transformers.pipeline("image-classification", model)(_PHOTO)
    return Answers(_scored(result_of("run", program, _PHOTO)["labels"], "label"), _scored(theirs, "label"))


def _objects(model: str, program: Path) -> Answers:
    theirs = transformers.pipeline("object-detection", model)(_PHOTO)
    ours = result_of("run", program, _PHOTO)["objects"]
    return Answers(_scored(ours, "label", "box"), _scored(theirs, "label", "box"))


def _masks(model: str, program: Path) -> Answers:
    """Each number is the share of the pixels that one mask has wrong."""
    theirs = transformers.pipeline("image-segmentation", model)(_PHOTO)
    ours = result_of("run", program, _PHOTO, "-o", _ARRAYS)["segments"]
    places = np.load(_ARRAYS)["segmentation"]
    wrong = [((places == place) != np.array(each["mask"], bool)).mean() for place, each in enumerate(theirs)]
    return Answers(
        Answer([each["label"] for each in ours], wrong),
        Answer([each["label"] for each in theirs], np.zeros(len(wrong))),
    )


def _depth(model: str, program: Path) -> Answers:
    """The numbers are relative to the greatest depth."""
    theirs = transformers.pipeline("depth-estimation", model)(_PHOTO)["predicted_depth"].numpy()
    result_of("run", program, _PHOTO, "-o", _ARRAYS)
    ours = np.load(_ARRAYS)["predicted_depth"]
    return Answers(Answer(ours.shape, ours / theirs.max()), Answer(theirs.shape, theirs / theirs.max()))


def _text_labels(model: str, program: Path) -> Answers:
    theirs = transformers.pipeline("text-classification", model)(_REVIEW, top_k=None)
    ours = result_of("run", program, "--prompt", _REVIEW)["labels"]
    return Answers(_scored(ours, "label"), _scored(theirs, "label"))


def _entities(model: str, program: Path) -> Answers:
    theirs = transformers.pipeline("token-classification", model)(_PASSAGES[0], aggregation_strategy="simple")
    ours = result_of("run", program, "--prompt", _PASSAGES[0])["entities"]
    keys = ("entity_group", "word", "start", "end")
    return Answers(_scored(ours, *keys), _scored(theirs, *keys))


@torch.no_grad()
def _span(model: str, program: Path) -> Answers:
    """transformers 5 has no pipeline for this, so the span is from the model's likeliest start and end."""
    passage = " ".join(_PASSAGES)
    inputs = transformers.AutoTokenizer.from_pretrained(model)(_QUESTION, passage, return_tensors="pt")
    outputs = transformers.AutoModelForQuestionAnswering.from_pretrained(model)(**inputs)
    start = inputs.token_to_chars(int(outputs.start_logits.argmax())).start
    end = inputs.token_to_chars(int(outputs.end_logits.argmax())).end
    ours = result_of("run", program, "--prompt", _QUESTION, "--passage", passage)
    return Answers(Answer(ours["answer"]), Answer(passage[start:end]))


def _ranking(model: str, program: Path) -> Answers:
    theirs = CrossEncoder(model).rank(_QUESTION, list(_PASSAGES))
    passages = [argument for passage in _PASSAGES for argument in ("--passage", passage)]
    ours = result_of("run", program, "--prompt", _QUESTION, *passages)["ranking"]
    return Answers(_scored(ours, "corpus_id"), _scored([dict(each) for each in theirs], "corpus_id"))


def _transcribing(recording: str, **settings: Any) -> Callable[[str, Path], Answers]:
    def compare(model: str, program: Path) -> Answers:
        samples = np.asarray(read_mono(Path(recording), _RATE))
        theirs = transformers.pipeline(_SPEECH, model)(samples, **settings)["text"]
        return Answers(Answer(result_of("run", program, recording)["text"].split()), Answer(theirs.split()))

    return compare


def _reply(model: str, program: Path) -> Answers:
    question = "What is she wearing?"
    content = [{"type": "image", "image": Image.open(_PHOTO)}, {"type": "text", "text": question}]
    pipeline = transformers.pipeline("image-text-to-text", model, dtype=torch.float32)
    # This is what an app gives the runner: one image, which has the encoder's size already.
    pipeline.processor.image_processor.do_image_splitting = False
    pipeline.processor.image_processor.do_resize = False
    (theirs,) = pipeline(
        text=[{"role": "user", "content": content}],
        return_full_text=False,
        generate_kwargs={"do_sample": False, "max_new_tokens": _REPLY_TOKENS},
    )
    ours = result_of("run", program, _PHOTO, "--prompt", question, "--max-tokens", _REPLY_TOKENS)
    return Answers(Answer(ours["text"].strip()), Answer(theirs["generated_text"].strip()))


# The pipeline's own default for Whisper is a beam search.
_GREEDY = {"num_beams": 1}
CASES = {
    "resnet": Case("image-classification", "microsoft/resnet-50", _photo_labels),
    "detr": Case("object-detection", "facebook/detr-resnet-50", _objects),
    "segformer": Case("image-segmentation", "seeded/segformer", _masks),
    "depth": Case("depth-estimation", "seeded/depth_anything", _depth),
    "sst-2": Case(
        "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", _text_labels
    ),
    "ner": Case("token-classification", "dslim/bert-base-NER", _entities),
    "squad": Case("question-answering", "distilbert/distilbert-base-cased-distilled-squad", _span),
    "ms-marco": Case("text-ranking", "cross-encoder/ms-marco-MiniLM-L6-v2", _ranking),
    "wav2vec2": Case(_SPEECH, "facebook/wav2vec2-base-960h", _transcribing(_SHORT_RECORDING)),
    "wav2vec2-exact": Case(
        _SPEECH,
        "facebook/wav2vec2-base-960h",
        _transcribing(_SHORT_RECORDING),
        ("--option", "exact_gelu=true"),
    ),
    "whisper": Case(
        _SPEECH,
        "openai/whisper-tiny",
        _transcribing(_LONG_RECORDING, return_timestamps=True, generate_kwargs=_GREEDY),
    ),
    "smolvlm": Case(
        "image-text-to-text", "HuggingFaceTB/SmolVLM-256M-Instruct", _reply, ("--image-size", "512")
    ),
}


def _write_inputs() -> None:
    Image.fromarray(skimage.data.astronaut()).save(_PHOTO)
    subprocess.run(["espeak-ng", "-w", _SHORT_RECORDING, _SENTENCES[0]], check=True)
    subprocess.run(["espeak-ng", "-s", "150", "-w", _LONG_RECORDING, " ".join(_SENTENCES)], check=True)
    for build in (image_models.segformer, image_models.depth_anything):
        image_models.saved(Path("seeded", build.__name__), build)


def _row(case: Case, backend: str, verbose: bool) -> list[str]:
    program = Path("model.pte")
    flags = ["--task", case.task, "--backend", backend, *case.flags]
    start = time.process_time()
    report = result_of("export", f"hf:{case.model}", *flags, "-o", program)
    seconds = time.process_time() - start
    ours, theirs = case.compare(case.model, program)
    is_same = ours.decisions == theirs.decisions
    if verbose or not is_same:
        print(f"ours:   {ours.decisions}\ntheirs: {theirs.decisions}", file=sys.stderr)
    has_numbers = is_same and len(theirs.numbers)
    return [
        f"`{case.task}`",
        case.model,
        backend,
        f"{seconds:.0f}",
        str(len(report["partitions"])),
        str(len(report["cpu_operators"])),
        "Yes" if is_same else "No",
        f"{np.abs(np.subtract(ours.numbers, theirs.numbers)).max():.0e}" if has_numbers else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=CASES, help="a case to run, in place of all")
    parser.add_argument("--backend", action="append", choices=("vulkan", "xnnpack"))
    parser.add_argument("--verbose", action="store_true", help="print both answers")
    arguments = parser.parse_args()
    backends = arguments.backend or ["vulkan", "xnnpack"]
    if "vulkan" in backends and not HAS_VULKAN_RUNTIME:
        sys.exit("set PTEKIT_VULKAN_RUNTIME to the Vulkan runtime's shared library")
    print("| Task | Model | Backend | Export, CPU s | Partitions | CPU calls | Same answer | Difference |")
    print("|" + "---|" * 8)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _write_inputs()
        for name in arguments.only or CASES:
            for backend in backends:
                print(f"| {' | '.join(_row(CASES[name], backend, arguments.verbose))} |", flush=True)


if __name__ == "__main__":
    main()
