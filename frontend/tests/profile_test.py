"""`ptekit profile`. No test here depends on how long anything takes."""

import json
import re
from pathlib import Path

import flatbuffers
import pytest
from torch import nn

import ptekit
from ptekit.exir_ext.timing import is_conclusive, ratio
from ptekit.tests.support.commands import assert_refused, invoke, result_of
from ptekit.tests.support.models import randn, seeded
from ptekit.tests.support.processes import python

X = randn(1, 4, 8, 8)


class Net(nn.Module):
    def __init__(self, depth=1):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Conv2d(4, 4, 3, padding=1) for _ in range(depth)))

    def forward(self, x):
        y = self.layers(x).transpose(2, 3)
        return y.contiguous().atan()


LINE = Net.forward.__code__.co_firstlineno + 1


def saved(path, depth=1, **options):
    return ptekit.lower(seeded(Net(depth)), (X,), options={"keep_small_partitions": True, **options}).save(
        path
    )[0]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("profile") / "m.pte")


def etdump(*runs):
    """Each run has events: a name, an instruction, a delegate's own name, and microseconds."""
    out = flatbuffers.Builder()

    def table(*fields):
        out.StartObject(8)
        for kind, slot, value in fields:
            getattr(out, f"Prepend{kind}Slot")(slot, value, None if kind != "UOffsetTRelative" else 0)
        return out.EndObject()

    def holding(slot, items):
        out.StartVector(4, len(items), 4)
        for item in reversed(items):
            out.PrependUOffsetTRelative(item)
        return table(("UOffsetTRelative", slot, out.EndVector()))

    def event(name, instruction, inner, length):
        texts = [("UOffsetTRelative", slot, out.CreateString(text)) for slot, text in ((0, name), (4, inner))]
        timed = table(*texts, ("Int32", 2, instruction), ("Uint64", 6, 5), ("Uint64", 7, 5 + 1000 * length))
        return table(("UOffsetTRelative", 0, timed))

    out.FinishSizePrefixed(holding(1, [holding(3, [event(*each) for each in run]) for run in runs]), b"ED00")
    return bytes(out.Output())


def shader(operator, node, kernel, count):
    call = f'{{"name": "{operator}", "delegate_node_id": {node}, "args": [inf]}}'
    return f'{{"operator": {call}, "kernel_name": "{kernel}", "operator_id": {count}}}'


def run_of(scale, first="aten.convolution.default"):
    return [
        ("", 0, shader(first, 0, "conv2d_im2col", 1), 100 * scale),
        ("", 0, shader(first, 0, "conv2d_gemm", 1), 200 * scale),
        ("", 0, shader("aten.permute_copy.default", 1, "permute", 2), 50),
        ("", 0, shader("aten.permute_copy.default", 1, "image_to_nchw", 3), 7),
        ("DELEGATE_CALL", 0, "", 400 * scale),
        ("OPERATOR_CALL", 1, "", 30),
        ("Method::execute", -1, "", 500 * scale),
    ]


def test_estimates_by_call_module_and_line(program):
    found = result_of("profile", program, "--estimate")
    convolution, transpose, tangent = found["calls"]
    assert (found["measured_on"], convolution["module"]) == (None, "layers.0")
    assert [transpose["source"], tangent["source"]] == [f"profile_test.py:{LINE + at}" for at in (0, 1)]
    load = {"moved_bytes": 2 * X.nbytes, "weight_bytes": 4 * (4 * 4 * 9 + 4), "operations": X.numel() * 36}
    assert convolution["load"] == {**load, "scratch_bytes": 0, "is_copy": False}
    assert found["total"]["copied_bytes"] == 2 * X.nbytes
    assert "estimated from shapes, and not measured" in invoke("profile", program, "--estimate").stdout
    assert str(Path(__file__).parent).encode() not in program.read_bytes()


def test_an_interpreter_is_never_timed(program, monkeypatch):
    monkeypatch.delenv("PTEKIT_VULKAN_RUNTIME", raising=False)
    found = result_of("profile", program)
    assert (found["run_seconds"], found["measured_on"]) == ([], None)
    assert "nothing was timed" in found["notes"][0]


def test_an_etdump_from_elsewhere(program, tmp_path):
    (dump := tmp_path / "phone.etdump").write_bytes(
        etdump([("Program::load_method", 0, "", 900)], *map(run_of, (50, 1, 2, 9)))
    )
    found = result_of("profile", program, "--etdump", dump)
    assert [call["seconds"] for call in found["calls"]] == pytest.approx([600e-6, 50e-6, 30e-6])
    assert (found["load_seconds"], found["other_seconds"]) == (
        pytest.approx(9e-4),
        {"reading outputs back": pytest.approx(7e-6)},
    )
    assert found["by_module"][0]["name"] == "layers.*"
    (tmp_path / "profile.json").write_text(json.dumps(found))
    for source in (dump, tmp_path / "profile.json"):
        result_of("inspect", program, "--profile", source, "--html", tmp_path / "m.html")
        assert all(
            text in (tmp_path / "m.html").read_text()
            for text in ("0.6 ms", f"profile_test.py:{LINE}", "layers.0.weight")
        )


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (etdump(run_of(1, first="aten.sin.default")), "has other calls"),
        (etdump(run_of(1))[:200], "damaged or cut short"),
        (etdump([]), "records no run"),
        (b"", "is not an ETDump"),
    ],
    ids=range(4),
)
def test_a_bad_etdump(program, tmp_path, contents, cause):
    (tmp_path / "dump").write_bytes(contents)
    assert_refused(cause, "profile", program, "--etdump", tmp_path / "dump")


def test_the_runtimes_own_etdump(tmp_path):
    path = saved(tmp_path / "cpu.pte", operator_allowlist="aten.tan")
    found = result_of("profile", path, "--runs", 2, "--save-etdump", tmp_path / "dump")
    assert len(found["run_seconds"]) == 2 and all(call["seconds"] > 0 for call in found["calls"])
    assert result_of("profile", path, "--etdump", tmp_path / "dump")["calls"] == found["calls"]


def test_two_files(program, tmp_path, monkeypatch):
    monkeypatch.delenv("PTEKIT_VULKAN_RUNTIME", raising=False)
    same, deeper = (
        result_of("profile", program, other) for other in (program, saved(tmp_path / "deep.pte", 2))
    )
    assert same["differences"] == [0] and deeper["differences"][0] > 0.1
    assert deeper["profiles"][1]["size_bytes"] > deeper["profiles"][0]["size_bytes"]


def test_a_slow_spell_falls_on_both_and_noise_settles_nothing():
    spells = [1, 3, 1, 2, 5]
    assert ratio([0.9 * each for each in spells], spells) == pytest.approx((0.9, 0))
    assert not is_conclusive([0.7, 1.2, 0.8, 1.1], [1] * 4, 0.03)
    assert not is_conclusive([0.5], [1], 0.03)


def test_a_deep_models_page_is_folded_by_layer(tmp_path):
    page = ptekit.inspect(saved(tmp_path / "deep.pte", 130)).html()
    assert re.findall(r"<summary>layers\.(\d+): ", page) == [str(at) for at in range(130)]


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        (["kernels", "{}"], "torch"),
        (["inspect", "{}"], "torch._dynamo"),
        (["backends"], "torch._dynamo"),
        (
            ["export", "torchvision:squeezenet1_1", "--random-weights", "-o", "{}.again"],
            "torch._inductor.lowering",
        ),
    ],
    ids=lambda each: each[0] if isinstance(each, list) else each,
)
@pytest.mark.extended
def test_commands_import_only_what_they_need(program, arguments, absent):
    result = python(
        "-X", "importtime", "-m", "ptekit", *(each.format(program) for each in arguments), "--debug"
    )
    imported = {line.rpartition(" ")[2] for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "unavailable" not in result.stdout, result.stderr[-2000:]
    assert "click" in imported and absent not in imported
