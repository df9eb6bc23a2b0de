"""`image-text-to-text`, against transformers' pipeline and ExecuTorch's own runner."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from PIL import Image

import ptekit
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.verdict import Refusal
from ptekit.frontend.export.tasks import trace_task
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.tasks import load_task
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.vision_language.methods import Parts
from ptekit.frontend.tasks.vision_language.prompts import Prompt, asking
from ptekit.frontend.tasks.vision_language.views import find_viewing, sample_photo
from ptekit.tests.support import vision_language as models
from ptekit.tests.support.commands import assert_refused, result_of
from ptekit.tests.support.runners import needs_vulkan_runtime

TASK = "image-text-to-text"


def request_for(model, processor, context=64, **settings):
    return TaskRequest(TASK, TaskModel(model, given_processor=processor), context, **settings)


def pipelines_reply(model, processor, photo, *texts):
    pipeline = transformers.pipeline(TASK, model=model, processor=processor)
    messages = [{"role": "user", "content": [{"type": "text", "text": text}]} for text in texts]
    messages[0]["content"].insert(0, {"type": "image", "image": Image.open(photo)})
    settings = {"do_sample": False, "max_new_tokens": 4}
    (result,) = pipeline(text=messages, return_full_text=False, generate_kwargs=settings)
    return result["generated_text"]


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    path = tmp_path_factory.mktemp("photos") / "photo.png"
    Image.fromarray(sample_photo((30, 70)).permute(1, 2, 0).numpy()).save(path)
    return path


@pytest.fixture(scope="module")
def tiled(tmp_path_factory):
    """A model that sees a photo in tiles, with its processor and its file."""
    model, processor = models.idefics3()
    program = tmp_path_factory.mktemp("tiled") / "m.pte"
    ptekit.lower(model, task=TASK, processor=processor, context=64).save(program)
    return model, processor, program


def test_run_gives_the_pipelines_reply_from_every_tile(tiled, photo):
    model, processor, program = tiled
    reply = result_of("run", program, photo, "--prompt", "What?", "--max-tokens", 4)
    assert reply["text"] == pipelines_reply(model, processor, photo, "What?") != ""
    assert reply["prompt_tokens"] > 3 * processor.image_seq_len
    assert_refused("the context of", "run", program, photo, "--prompt", "long " * 10)


def test_verify_measures_the_loss_on_photos(tiled, photo):
    model, _, program = tiled
    assert ptekit.verify(program, model, on=[photo], max_loss=1e-8).passed


@needs_vulkan_runtime
def test_executorchs_runner_gives_the_models_reply_by_the_manifest(tiled):
    model, processor, program = tiled
    image = sample_photo((16, 16))
    torch.save(image, program.with_suffix(".pt"))
    manifest = json.loads(program.with_suffix(".manifest.json").read_text())
    step = next(step for step in manifest["preprocessing"] if step["step"] == "image_prompt")
    script = """
import ctypes, os, sys, torch
from executorch.extension.llm import runner
ctypes.CDLL(os.environ["PTEKIT_VULKAN_RUNTIME"], ctypes.RTLD_GLOBAL)
stem, before, after = sys.argv[1:]
image = runner.make_image_input(torch.load(f"{stem}.pt"))
parts = [runner.make_text_input(before), image, runner.make_text_input(after)]
pieces, config = [], runner.GenerationConfig(echo=False, max_new_tokens=4, temperature=0.0)
runner.MultimodalRunner(f"{stem}.pte", f"{stem}.tokenizer.json").generate(parts, config, pieces.append)
print("reply:" + repr("".join(pieces)), flush=True)
os._exit(0)
"""
    after = step["after_image"].replace("\N{OBJECT REPLACEMENT CHARACTER}", "What?")
    command = [sys.executable, "-c", script, program.with_suffix(""), step["before_image"], after]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    inputs = processor(
        text="<s><user><image>What?<user>", images=[image], do_resize=False, return_tensors="pt"
    )
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=4)[0, -4:]
    assert f"reply:{processor.decode(tokens)!r}" in output


@pytest.mark.parametrize(
    ("make", "size"),
    [(models.llava, None), (models.gemma3, None), (models.qwen, (16, 24)), (models.mistral3, (16, 24))],
)
@torch.no_grad()
def test_the_parts_give_the_models_logits_for_two_images_after_a_rewind(make, size):
    model, processor = make()
    parts = Parts(model, find_viewing(processor, models.IMAGE_TOKEN, size), 64, torch.uint8)
    prompter = parts.viewing.whole_photo
    first = sample_photo(prompter.view.size)
    second = first.flip(2)
    once = prompter.prompt(asking("ab"), first)
    ((span, _),) = once.images.items()
    later = range(span.start + len(once.tokens), span.stop + len(once.tokens))
    twice = Prompt(once.tokens * 2, {span: first[None], later: second[None]})
    for prompt in (Prompt([9, *once.tokens], {range(span.start + 1, span.stop + 1): second[None]}), twice):
        position = 0
        for rows in parts.rows(prompt):
            logits = parts.decoder(rows, torch.tensor([position]))
            position += rows.shape[1]

    one, other = (prompter.inputs(asking("ab"), image) for image in (first, second))
    per_token = [name for name in one if one[name].shape == one["input_ids"].shape]
    inputs = {name: torch.cat([one[name], other[name]], int(name in per_token)) for name in one}
    torch.testing.assert_close(logits, model(**inputs).logits[:, -1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("text", ["a<image>b", "</s><user>", "\N{OBJECT REPLACEMENT CHARACTER}<s>"])
def test_the_name_of_a_special_token_stays_text(text):
    _, processor = models.llava()
    prompter = find_viewing(processor, models.IMAGE_TOKEN, None).prompter
    plain = prompter.prompt(asking(""), sample_photo((16, 16))).tokens
    letters = [models.TOKENS.index(letter) for letter in text if letter in models.TOKENS]
    assert prompter.prompt(asking(text), sample_photo((16, 16))).tokens == [*plain[:-1], *letters, plain[-1]]


def test_calibration_reaches_each_method(photo):
    request = request_for(*models.llava(), calibration=[photo], quantize="int4", runner="react-native")
    prepared = load_task(TASK).prepare(request)
    image, tokens, (rows, _) = prepared.calibration
    assert prepared.methods["vision_encoder"].example[0].dtype == torch.float32
    assert image[0].shape == (1, 3, 16, 16)
    assert rows.shape[1] == tokens[0].shape[1] + 16


def deepstack():
    return models.qwen("qwen3_vl", hidden_size=16, deepstack_visual_indexes=[0], num_position_embeddings=16)


@pytest.mark.parametrize(
    ("make", "settings", "cause"),
    [
        (models.paligemma, {}, "both ways over the whole prompt"),
        (deepstack, {"image_size": 16}, "takes deepstack_visual_embeds"),
        (models.qwen, {}, "as in --image-size 24x32"),
        (models.qwen, {"image_size": "17x17"}, "such as 16x16"),
        (models.qwen, {"image_size": "16..32"}, "no range"),
        (models.llava, {"image_size": 32}, "16x16 alone"),
        (models.llava, {"context": 16}, "larger --context"),
        (models.llava, {"calibration": "text"}, "calibrated on photos"),
        (lambda: (models.llava()[0], None), {}, "no processor"),
    ],
)
def test_what_the_runner_cannot_serve_is_refused_with_the_cause(make, settings, cause):
    with pytest.raises(UsageError, match=cause):
        trace_task(request_for(*make(), **settings))


@torch.no_grad()
def test_a_model_that_treats_an_image_in_an_unknown_way_is_refused():
    model, processor = models.llava()

    def change_the_logits(_module, _args, kwargs, output):
        output.logits *= 1.1 if "pixel_values" in kwargs else 1

    model.register_forward_hook(change_the_logits, with_kwargs=True)
    method = load_task(TASK).prepare(request_for(model, processor)).methods["text_decoder"]
    with pytest.raises(Refusal, match="given a prompt with a photo"):
        method.check_decoder(method.module)
