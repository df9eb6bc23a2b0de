"""`quantize="auto"`: what it chooses, that the loss holds on other data, and what it reports and refuses."""

import json

import pytest
import torch
import transformers
from torch import nn

import ptekit
from ptekit.backends.vulkan.traffic import bytes_moved
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.quantization.plan import divide
from ptekit.frontend.execution.measures import Score
from ptekit.frontend.export.auto.held_out import upper_bound
from ptekit.tests.support.decoders import saved, small
from ptekit.tests.support.models import Function, randn
from ptekit.tests.support.payloads import vulkan_graphs

IMAGES = [randn(1, 3, 24, 24, seed=seed) for seed in range(12)]
ROWS = [randn(8, 64, seed=seed) for seed in range(24)]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Gate(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x.mean((2, 3), keepdim=True))


def conv(inputs, outputs, size=3):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2)


def resnet():
    torch.manual_seed(0)
    blocks = [nn.Sequential(Residual(conv(16, 16), nn.ReLU(), conv(16, 16)), nn.ReLU()) for _ in range(4)]
    return nn.Sequential(conv(3, 16), nn.ReLU(), *blocks, conv(16, 4, 1)).eval()


def gated():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(conv(16, 16), nn.SiLU(), Gate(conv(16, 16, 1), nn.Hardsigmoid())) for _ in range(3)
    ]
    return nn.Sequential(conv(3, 16), nn.Hardswish(), *blocks).eval()


def branches():
    """Returns a sum of two layers of one size, of which the second hardly matters."""
    torch.manual_seed(0)
    layers = {"loud": nn.Linear(64, 256), "quiet": nn.Linear(64, 256)}
    return Function(lambda m, x: m.loud(x) + m.quiet(x).tanh() / 50, **layers)


def auto(model, calibration, backend="vulkan", labels=None, **options):
    options = {"keep_small_partitions": True, **options}
    settings = {"quantize": "auto", "calibration": calibration, "options": options, "labels": labels}
    return ptekit.lower(model, (calibration[0],), backend, **settings)


def choices(lowered):
    return {layer.name: (layer.weight, layer.activations) for layer in lowered.report.precision.layers}


def further(samples):
    return [randn(*samples[0].shape, seed=seed) for seed in range(100, 104)]


def assert_holds(lowered, model, samples, max_loss, tmp_path):
    """Checks that the file passes both kinds of verification, and loses about what the report says."""
    lowered.save(path := tmp_path / "auto.pte")
    exact = ptekit.verify(path, model, (samples[0],), calibration=samples)
    assert exact.passed and exact.quantization, exact
    gate = ptekit.verify(path, model, (samples[0],), on=further(samples), max_loss=max_loss)
    assert gate.passed, gate
    assert gate.accuracy.loss < 2 * lowered.report.precision.held_out_loss + 1e-6


@pytest.mark.parametrize(("make", "precision", "share"), [(resnet, "int8", 0.4), (gated, "fp16", 0.6)])
def test_a_cnn_moves_few_bytes_within_the_loss(make, precision, share, tmp_path):
    def moved(lowered):
        return sum(bytes_moved(call)[0] for graph in vulkan_graphs(lowered.buffer) for call in graph.calls)

    model = make()
    lowered = auto(model, IMAGES, max_loss=0.005)
    assert choices(lowered)["2.0" if make is gated else "2.0.0"][1] == precision
    assert moved(lowered) <= share * moved(ptekit.lower(model, (IMAGES[0],)))
    assert_holds(lowered, model, IMAGES, 0.005, tmp_path)


@pytest.mark.parametrize(
    ("max_loss", "loud", "quiet"), [(0.02, "int4", "int4"), (1e-4, "int8", "int4"), (1e-12, "float32", None)]
)
def test_the_loss_is_spent_where_it_saves_most(max_loss, loud, quiet):
    lowered = auto(branches(), ROWS, max_loss=max_loss)
    assert choices(lowered)["loud"][0] == loud
    assert quiet in (None, choices(lowered)["quiet"][0])
    assert lowered.report.precision.loss_bound <= max_loss


def test_a_layer_with_outliers_stays_out_of_int8_activations():
    model = resnet()
    with torch.no_grad():
        # One channel is large, and is not used.
        model[2][0][0].bias[0] = 3000
        model[2][0][2].weight[:, 0] = 0
    chosen = choices(auto(model, IMAGES, targets="powervr"))
    assert chosen["2.0.0"][1] == chosen["2.0.2"][1] == "float32" and chosen["4.0.0"][1] == "int8"


def test_held_out_data_overrules_the_estimates():
    held_out = {id(x) for (x,) in divide([[x] for x in IMAGES]).held_out}
    # Ranges from the other images would clip these.
    images = [x * 10 if id(x) in held_out else x for x in IMAGES]
    lowered = auto(resnet(), images, targets="powervr")
    assert choices(lowered)["0"][1] == "float32"
    assert lowered.report.precision.loss_bound <= 0.005


def test_a_layer_that_reads_state_is_judged_as_the_calls_go_on(tmp_path):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.mix = nn.Linear(64, 64, bias=False)
            self.register_buffer("hidden", torch.zeros(8, 64))

        def forward(self, x):
            self.hidden.copy_((x + 2 * self.mix(self.hidden)).tanh())
            return self.hidden * 2

    lowered = auto(Recurrent().eval(), ROWS, max_loss=2e-4)
    assert choices(lowered)["mix"][0] == "int8"
    assert_holds(lowered, Recurrent().eval(), ROWS, 2e-4, tmp_path)


def test_state_that_fills_up_starts_again():
    class Log(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(64, 64)
            self.register_buffer("rows", torch.zeros(3, 8, 64))
            self.register_buffer("count", torch.zeros(1, dtype=torch.int64))

        def forward(self, x):
            self.rows.index_copy_(0, self.count, self.layer(x)[None])
            self.count.add_(1)
            return self.rows.sum(0)

    assert auto(Log().eval(), ROWS).report.precision.held_out_calls == 8


def test_a_classifier_keeps_its_clear_classes():
    torch.manual_seed(0)
    model = nn.Linear(64, 256)
    with torch.no_grad():
        model.weight *= 100
        # The cosine sees little but this.
        model.bias += 1000
    name = "weight"
    assert choices(auto(model, ROWS))[name][0] == "int4"
    lowered = auto(model, ROWS, labels=[*map(str, range(256))])
    assert choices(lowered)[name][0] != "int4" and lowered.report.precision.top_1_disagreement is not None


def test_the_target_and_the_options_limit_the_choice():
    def activations(**options):
        return {precision for _, precision in choices(auto(gated(), IMAGES[:4], **options)).values()}

    assert "fp16" not in activations(targets="powervr")
    assert activations(activations="float32") == {"float32"}
    assert choices(auto(branches(), ROWS, max_loss=0.02, module_encodings="quiet:fp16"))["quiet"][0] == "fp16"


@pytest.mark.parametrize(("make", "samples"), [(resnet, IMAGES), (branches, ROWS)])
def test_on_xnnpack(make, samples, tmp_path):
    lowered = auto(make(), samples, "xnnpack", max_loss=1e-3)
    assert "int8" in {weight for weight, _ in choices(lowered).values()}
    assert_holds(lowered, make(), samples, 1e-3, tmp_path)


def test_the_inputs_that_xnnpack_rounds_on_each_call_count():
    torch.manual_seed(0)
    outliers = torch.tensor([1e3, *[1] * 63])
    layers = {"hurt": nn.Linear(64, 256), "plain": nn.Linear(64, 256)}
    layers["hurt"].weight.data[:, 0] = 0
    chosen = choices(
        auto(Function(lambda m, x: m.hurt(x * outliers) + m.plain(x), **layers), ROWS, "xnnpack")
    )
    assert (chosen["hurt"][0], chosen["plain"][0]) == ("fp16", "int8")


@pytest.mark.parametrize(
    ("task", "family", "kind", "measure"),
    [
        ("feature-extraction", "bert", "AutoModel", "1 - cosine"),
        ("text-generation", "llama", "AutoModelForCausalLM", "KL divergence"),
        ("text2text-generation", "bart", "AutoModelForSeq2SeqLM", "KL divergence"),
    ],
)
def test_a_task_is_held_to_its_own_measure(task, family, kind, measure, tmp_path, monkeypatch):
    monkeypatch.delenv("PTEKIT_VULKAN_RUNTIME", raising=False)
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    saved(
        small(family, getattr(transformers, kind), num_hidden_layers=1, **sizes), folder := tmp_path / "model"
    )
    words = torch.randint(88, (30, 6), generator=torch.Generator().manual_seed(0)).tolist()
    lines = [" ".join(f"w{number}" for number in line) for line in words]
    text = "\n".join(lines[:24])
    lowered = ptekit.lower(folder, task=task, context=12, quantize="auto", calibration=text)
    chosen = lowered.report.precision
    assert (chosen.measure, chosen.held_out_calls) == (measure, 8)
    assert "int8" in {layer.weight for layer in chosen.layers}
    lowered.save(path := tmp_path / "auto.pte")
    gate = ptekit.verify(path, folder, on=lines[24:], max_loss=0.005)
    assert gate.passed and 1 / 3 < gate.accuracy.loss / chosen.held_out_loss < 3, (gate, chosen)
    if task == "text-generation":
        exact = ptekit.verify(path, folder, calibration=text)
        assert exact.passed and exact.quantization, exact


def test_attention_whose_scores_need_float32_keeps_them(tmp_path):
    model = small("qwen2", num_hidden_layers=1, rope_parameters={"rope_type": "default", "rope_theta": 1e12})
    attention = model.model.layers[0].self_attn
    # These channels hardly rotate, so they add nearly the same large number to every score.
    attention.q_proj.bias.data[3::4] = attention.k_proj.bias.data[3::4] = 60
    for projection in (attention.q_proj, attention.k_proj):
        projection.weight.data[3::4] = 0
    saved(model, folder := tmp_path / "model")
    rows = torch.randint(8, 96, (12, 1, 8), generator=torch.Generator().manual_seed(0))
    calls = [(row, torch.tensor([0])) for row in rows]
    report = ptekit.lower(
        folder, task="text-generation", context=8, quantize="auto", calibration=calls
    ).report
    in_fp16 = {each.operator for each in report.approximations if "float16" in each.description}
    in_float32 = {note.operator for note in report.notes if "stays float32" in note.description}
    assert "ptekit.attend.default" in in_float32 or not in_fp16


def test_a_backend_without_int8_kernels_keeps_float_activations():
    report = ptekit.explain(resnet(), (IMAGES[0],), "demo", quantize="auto", calibration=IMAGES[:4])
    assert {layer.activations for layer in report.precision.layers} == {"float32"}


def test_an_output_with_no_gradient_is_held_too():
    torch.manual_seed(0)
    model = Function(lambda m, x: m.layer(x).argmax(-1), layer=nn.Linear(64, 256))
    assert choices(auto(model, ROWS))["layer"][0] != "int4"


def test_inference_mode_changes_nothing():
    with torch.inference_mode():
        buffer = auto(resnet(), [x.clone() for x in IMAGES[:6]]).buffer
    assert buffer == auto(resnet(), IMAGES[:6]).buffer


def test_a_method_that_no_call_fits_stays_in_floats():
    methods = {
        "seen": torch.export.export(branches(), (ROWS[0],)),
        "unseen": torch.export.export(
            Function(lambda m, x: m.other(x), other=nn.Linear(32, 64)), (randn(32),)
        ),
    }
    chosen = choices(ptekit.lower(methods, quantize="auto", calibration=ROWS))
    assert chosen["other"] == ("float32", "float32") and chosen["quiet"][0] == "int4"


def test_a_model_with_no_weight_is_only_warned_of():
    assert "nothing was quantized" in str(auto(nn.Sigmoid(), ROWS).report)


def test_the_bytes_do_not_depend_on_the_threads():
    threads = torch.get_num_threads()
    buffers = set()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            buffers.add(auto(resnet(), IMAGES).buffer)
    finally:
        torch.set_num_threads(threads)
    assert len(buffers) == 1


def test_the_report_has_each_choice_with_its_saving_and_its_loss():
    report = auto(branches(), ROWS, max_loss=1e-4, activations="float32").report
    chosen = json.loads(json.dumps(report.as_dict()))["precision"]
    loud, quiet = chosen["layers"]
    assert (chosen["measure"], chosen["calibration_calls"], chosen["held_out_calls"]) == ("1 - cosine", 16, 8)
    assert loud["saved_weight_bytes"] == 256 * (64 * 3 - 4) < quiet["saved_weight_bytes"]
    assert loud["loss"] + quiet["loss"] == pytest.approx(chosen["held_out_loss"], rel=0.01)
    assert "loud: int8 weight, float32 activations; saves 48128 bytes of weights, loses" in str(report)
    assert "held-out loss" in str(report)


def test_the_report_counts_fp16_scales_as_such():
    report = auto(branches(), ROWS, max_loss=0.02, force_fp16=True, fp16_error_budget=1).report
    assert {weight.bytes for weight in report.weights} == {256 * (32 + 2 * 2)}
    assert report.precision.layers[0].saved_weight_bytes == 256 * (64 * 4 - 32 - 2 * 2)


def test_a_tiny_limit_leaves_all_in_float32():
    assert set(choices(auto(resnet(), IMAGES[:4], max_loss=1e-300)).values()) == {("float32", "float32")}


def test_the_margin_grows_with_the_spread_and_shrinks_with_the_count():
    uneven = [Score(1.0), Score(3.0)]
    assert upper_bound(uneven) > upper_bound(uneven * 4) > upper_bound([Score(2.0)] * 8) > 2


@pytest.mark.parametrize(
    ("scheme", "calibration", "options", "message"),
    [
        ("auto", None, {}, "give calibration too"),
        ("auto", ROWS[:3], {}, "at least 4 different calls .* has 3"),
        ("auto", ROWS[:2] * 8, {}, "at least 4 different calls .* has 2"),
        ("auto", [torch.zeros(8, 64)] * 8, {}, "is constant"),
        ("int8", [torch.ones(8, 64)], {"activations": "int8"}, "is constant"),
        ("auto", ROWS, {"max_loss": "0"}, "above 0"),
        ("auto", ROWS, {"max_loss": "nan"}, "above 0"),
        ("int8", ROWS, {"max_loss": 0.1}, "max_loss is for quantize=auto"),
        ("auto", ROWS, {"max_loss": 1e-6, "module_encodings": "loud:int4"}, "cannot be met"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(scheme, calibration, options, message):
    with pytest.raises(UsageError, match=message):
        ptekit.lower(branches(), (ROWS[0],), quantize=scheme, calibration=calibration, options=options)
