"""`--weights-file`: every weight leaves the program, and only its own file will do."""

import shutil
from dataclasses import replace

import pytest
import torch
from executorch.exir.backend.backend_details import PreprocessResult
from torch import nn

import ptekit
from ptekit.backends import demo
from ptekit.exir_ext.executorch_internals import named_data_store
from ptekit.exir_ext.program.runtime import RuntimeFailure, RuntimeProcess
from ptekit.exir_ext.pte.files import PteFile, external_key, read_data_file
from ptekit.frontend.export import stages
from ptekit.tests.support.commands import assert_refused, invoke, result_of
from ptekit.tests.support.decoders import small, tokenizer
from ptekit.tests.support.models import export, randn, seeded

X = randn(4, 32)
MODEL_FILE = """
import torch

def model():
    torch.manual_seed(0)
    return torch.nn.Linear(32, 8), (torch.randn(4, 32),)
"""


class Mixed(nn.Module):
    """Has a weight for a delegate, one that the CPU reads in two shapes, and state with an initial value."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(32, 32) / 8)
        self.shift = nn.Parameter(torch.randn(4, 32))
        self.register_buffer("total", torch.randn(4, 32))

    def forward(self, x):
        self.total += torch.atan2(x @ self.weight, self.shift)
        return self.total * 2, self.shift.view(32, 4).atan2(x.view(32, 4))


def mixed(seed=0):
    torch.manual_seed(seed)
    return Mixed()


def save(path, model, backend="demo", **settings):
    options = {"keep_small_partitions": True, **settings.pop("options", {})}
    return ptekit.lower(model, (X,), backend, options, weights_file=True, **settings).save(path)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    save(folder / "m.pte", mixed(), "xnnpack")
    save(folder / "other.pte", mixed(seed=1), "xnnpack")
    return folder


@pytest.fixture
def folder(originals, tmp_path):
    """Holds two exports of one architecture, `m` and `other`, with different weights."""
    return shutil.copytree(originals, tmp_path / "copy")


@pytest.fixture(scope="module")
def runtime():
    with RuntimeProcess([]) as process:
        yield process


@pytest.mark.parametrize("backend", ["vulkan", "xnnpack", "cuda", "demo"])
def test_every_weight_leaves_the_program_and_is_found_after_a_move(backend, tmp_path):
    model = mixed()
    (tmp_path / "first").mkdir()
    files = save(
        tmp_path / "first/m.pte", model, backend, options={"operator_blocklist": "aten.atan2.default"}
    )
    assert [file.name for file in files] == ["m.pte", "m.ptd"]
    moved = (tmp_path / "first").rename(tmp_path / "second")

    program, data = (moved / "m.pte").read_bytes(), (moved / "m.ptd").read_bytes()
    for tensor in model.state_dict().values():
        first_elements = [element.numpy().tobytes() for element in tensor.flatten()[:8]]
        assert all(element in data and element not in program for element in first_elements)
    inspection = ptekit.inspect(moved / "m.pte")
    assert inspection.method().delegates and not inspection.problems
    assert inspection.external_data.files[str(moved / "m.ptd")] >= 4 * 32 * (32 + 4 + 4)
    with ptekit.load(moved / "m.pte") as loaded:
        for _ in range(2):
            torch.testing.assert_close(loaded(X), model(X), atol=1e-4, rtol=1e-4)


def test_a_constant_on_a_device_moves_too(tmp_path):
    program, _ = save(tmp_path / "m.pte", mixed(), options={"target_device": "cuda:0"})
    values = [value.val for value in PteFile.open(program).program.execution_plan[0].values]
    assert [
        value.sizes for value in values if external_key(value) and value.extra_tensor_info.device_type
    ] == [[32, 32]]
    assert ptekit.verify(program, mixed(), (X,)).passed


def test_methods_share_quantized_weights_and_constant_methods_need_none(tmp_path, runtime):
    model = seeded(nn.Linear(32, 256))
    methods = {"few": export(model, X), "many": export(model, randn(8, 32))}
    settings = {"backend": "xnnpack", "quantize": "int8", "constant_methods": {"table": torch.arange(3.0)}}
    (whole,) = ptekit.lower(methods, **settings).save(tmp_path / "whole.pte")
    program, data = ptekit.lower(methods, weights_file=True, **settings).save(tmp_path / "m.pte")
    assert 32 * 256 < data.stat().st_size < 2 * 32 * 256
    calls = [("few", [X]), ("many", [randn(8, 32)])]
    torch.testing.assert_close(runtime.run(program, calls, data), runtime.run(whole, calls), atol=0, rtol=0)
    assert runtime.run(program, [("table", [])])[0][0].tolist() == [0, 1, 2]


class Returning(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(32))
        self.register_buffer("anchors", torch.randn(3, 2))

    def forward(self, x):
        return x * self.scale, self.anchors, self.anchors.view(6), self.scale.view(4, 8)


def test_constants_that_are_returned_keep_their_values(tmp_path, runtime):
    model = Returning()
    program, data = save(tmp_path / "m.pte", model)
    torch.testing.assert_close(runtime.run(program, [("forward", [X])], data), [list(model(X))])


def test_a_task_answers_as_it_does_with_its_weights_inside(tmp_path):
    settings = {"task": "text-generation", "context": 16, "tokenizer": tokenizer()}
    model = small("llama", num_hidden_layers=1)
    program, data, *_ = ptekit.lower(model, weights_file=True, **settings).save(tmp_path / "m.pte")
    assert data.stat().st_size > sum(weight.nbytes for weight in model.parameters())
    prompt = tokenizer()("w1 w2", return_tensors="pt").input_ids
    expected = model.generate(prompt, max_new_tokens=4, do_sample=False)[0, prompt.shape[1] :]
    moved = shutil.move(data, tmp_path / "elsewhere.bin")
    answer = result_of("run", program, "--prompt", "w1 w2", "--raw", "--max-tokens", 4, "--data", moved)
    assert answer["text"].strip() == tokenizer().decode(expected, skip_special_tokens=True)


def damage(folder, how):
    data = folder / "m.ptd"
    if how == "missing":
        data.unlink()
    elif how == "truncated":
        data.write_bytes(data.read_bytes()[:-1])
    else:
        # The right file lies beside it, but an app would not load that one.
        data.rename(folder / "backup.ptd")
        shutil.copyfile(folder / "other.ptd", data)


@pytest.mark.parametrize(
    ("how", "cause"),
    [("missing", "there is no"), ("truncated", "cut short"), ("mismatched", "from another export")],
)
def test_a_bad_weights_file_is_an_error_in_ptekit_and_in_an_app(folder, runtime, how, cause):
    damage(folder, how)
    program, data = folder / "m.pte", folder / "m.ptd"
    ptekit.save_samples(samples := folder / "m.samples.ptd", {"forward": [((X,), X)]}, program=program)
    for use in (ptekit.load, lambda path: ptekit.verify(path, mixed(), (X,))):
        with pytest.raises(ptekit.PtekitError, match=cause):
            use(program)
    assert_refused(cause, "run", program, samples)
    assert_refused(cause, "profile", program)
    assert_refused(cause, "bundle", program, "-o", folder / "bundle")
    inspected = invoke("inspect", program)
    assert inspected.exit_code == 1 and (cause if data.exists() else how) in inspected.output
    with pytest.raises(RuntimeFailure, match="the runtime failed"):
        runtime.run(program, [("forward", [X])], data if data.exists() else None)


def with_demo_results(monkeypatch, change):
    """Makes the demo backend a backend that holds weights, and applies `change` to what it compiles."""
    build = demo.BACKEND.details.build
    monkeypatch.setattr(demo.BACKEND.details, "build", lambda *arguments: change(build(*arguments)))
    monkeypatch.setattr(stages, "load_backend", lambda _: replace(demo.BACKEND, holds_constants=True))


def test_weights_that_a_backend_keys_by_name_cannot_be_swapped(tmp_path, monkeypatch):
    blobs = iter([b"first weights", b"other weights"])

    def add_weight(result):
        store = named_data_store({"layer.weight": next(blobs)}, alignment=16)
        return PreprocessResult(result.processed_bytes, data_store_output=store)

    with_demo_results(monkeypatch, add_weight)
    sine = type("Sine", (nn.Module,), {"forward": lambda self, x: x.sin()})()
    program, data = save(tmp_path / "m.pte", sine)
    _, other = save(tmp_path / "other.pte", sine)
    assert bytes(read_data_file(data)["layer.weight"]) == b"first weights"
    with pytest.raises(ptekit.PtekitError, match="from another export"):
        ptekit.load(program, data=other)


def test_a_backend_with_no_named_data_is_warned_of(monkeypatch):
    with_demo_results(monkeypatch, lambda result: result)
    sine = type("Sine", (nn.Module,), {"forward": lambda self, x: x.sin()})()
    (warning,) = ptekit.lower(sine, (X,), "demo", weights_file=True).report.warnings
    assert "BackendWithCompilerDemo stores no named data" in warning


def test_the_command_writes_the_same_pair_again_and_repairs_a_damaged_one(tmp_path):
    (source := tmp_path / "model.py").write_text(MODEL_FILE)
    command = ("export", f"{source}:model", "--backend", "demo", "--weights-file", "-o", tmp_path / "m.pte")
    files = [tmp_path / name for name in ("m.pte", "m.ptd")]
    assert result_of(*command, "--verify")["files"] == list(map(str, files))
    first = [file.read_bytes() for file in files]
    damage(tmp_path, "truncated")
    result_of(*command)
    assert [file.read_bytes() for file in files] == first
    assert_refused("another output too", *command, "--samples", files[1])
    assert_refused("holds the weights of", *command[:-1], tmp_path / "other.pte", "--samples", files[1])


def test_saving_replaces_only_the_programs_own_weights(folder):
    lowered = ptekit.lower(seeded(nn.Linear(32, 2)), (X,), "demo", weights_file=True)
    (folder / "notes.ptd").write_text("Something of the user's.")
    ptekit.save_samples(folder / "calls.ptd", {"forward": [((X,), X)]})
    (folder / "m.pte").rename(folder / "renamed.pte")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    refusals = {
        "notes": "not a program's weights",
        "calls": "not a program's weights",
        "m": "renamed.pte needs",
    }
    for name, cause in refusals.items():
        with pytest.raises(ptekit.PtekitError, match=cause):
            lowered.save(folder / f"{name}.pte")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before

    # Weights whose program is gone are of no more use.
    (folder / "renamed.pte").unlink()
    for name in ("m.pte", "other.pte"):
        lowered.save(folder / name)
        assert not ptekit.inspect(folder / name).problems


@pytest.mark.parametrize(("twin", "saved"), [("twin", "twin"), ("twin", "m"), ("inner/twin", "inner/twin")])
def test_saving_keeps_weights_that_two_programs_share_through_a_link(folder, twin, saved):
    (folder / "inner").mkdir()
    shutil.copyfile(folder / "m.pte", folder / f"{twin}.pte")
    (folder / f"{twin}.ptd").symlink_to(folder / "m.ptd")
    before = (folder / "m.ptd").read_bytes()
    with pytest.raises(ptekit.PtekitError, match=r"\.pte needs"):
        save(folder / f"{saved}.pte", nn.Linear(32, 2))
    assert (folder / "m.ptd").read_bytes() == before
