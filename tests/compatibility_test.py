"""Files that a release wrote still open, and code written against a release still works.

Each folder of `released/` is named after a commit. Its files are that commit's output, and are never remade.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import ptekit
from ptekit.exir_ext.pte.files import read_data_file
from ptekit.tests.released import interface, models
from ptekit.tests.support.commands import result_of

RELEASES = sorted(path.parent for path in Path(__file__).with_name("released").glob("*/interface.json"))
PROGRAMS = [path for release in RELEASES for path in sorted(release.glob("*.pte"))]
# These public names were removed on purpose. The changelog gives the upgrade step for each.
REMOVED = {"ptekit.exir_ext.partition:Report.add_kernel_faults"}


def stored(release):
    return json.loads((release / "interface.json").read_text())


def test_there_is_something_to_check():
    assert {path.stem.split("-")[1] for path in PROGRAMS} == {"vulkan", "cuda"}


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_program_inspects_and_verifies(path):
    inspection = ptekit.inspect(path)
    assert (inspection.problems, inspection.external_data.missing) == ([], [])
    assert all(delegate.facts for delegate in inspection.methods[0].delegates)
    result = ptekit.verify(path, *getattr(models, path.stem.split("-")[0])())
    assert result.passed and result.trials, result


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_stored_samples_hold_eagers_call(release):
    model, (x,) = models.image()
    samples = read_data_file(release / "image.samples.ptd")
    for key, expected in (("forward/0/input/0", x), ("forward/0/output/0", model(x))):
        torch.testing.assert_close(
            torch.frombuffer(bytearray(samples[key]), dtype=x.dtype), expected.flatten()
        )


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_stored_samples_run_with_no_warning(release):
    result = result_of("run", release / "image-vulkan.pte", release / "image.samples.ptd")
    assert result["warnings"] == [] and result["calls"][0]["outputs"][0]["error"] < 1e-2


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_stored_program_keeps_its_weights_once_it_is_loaded(release, tmp_path):
    for name in ("counter-cuda.pte", "counter-cuda.ptd"):
        shutil.copyfile(release / name, tmp_path / name)
    model, inputs = models.counter()
    with ptekit.load(tmp_path / "counter-cuda.pte") as program:
        program.data.write_bytes(bytes(program.data.stat().st_size))
        torch.testing.assert_close(program(*inputs), model(*inputs))
        assert program.inspection.method().delegates[0].facts.has_state


def stored_files(name):
    paths = [release / name for release in RELEASES if (release / name).exists()]
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.parent.name)


@stored_files("chat-vulkan.pte")
def test_a_stored_task_replies_as_its_model_does(path):
    (model,) = models.chat()
    expected = model.generate(torch.tensor([[0, 1, 2]]), max_new_tokens=5, do_sample=False)[0, 3:]
    assert result_of("run", path, "--prompt", "abc", "--max-tokens", "5")["tokens"] == expected.tolist()


@stored_files("image.tuning.json")
def test_a_stored_tuning_table_still_names_the_problems(path):
    def with_table(table):
        return ptekit.lower(*models.image(), options={"tuning": table}).buffer

    table = json.loads(path.read_text())
    assert with_table(path) == with_table(table)
    for problem in table["problems"].values():
        before = with_table(table)
        problem["form"] = next(variant for variant in problem["seconds"] if variant != problem["form"])
        assert with_table(table) != before


def accepts_old_calls(old, new):
    """Says whether every call of the old signature still works. Each is a list of [name, kind, default]."""
    if old is None:
        return True
    by_position = [parameter for parameter in old if parameter[1].startswith("POSITIONAL")]
    return (
        new is not None
        and new[: len(by_position)] == by_position
        and all(parameter in new for parameter in old)
        and all(
            default != "required" or kind.startswith("VAR")
            for name, kind, default in new
            if [name, kind, default] not in old
        )
    )


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_python_names_and_signatures(release):
    now = interface.python_names()
    released = [(name, old) for name, old in stored(release)["python_names"].items() if name not in REMOVED]
    assert [name for name, old in released if name not in now or not accepts_old_calls(old, now[name])] == []


@pytest.mark.parametrize(
    ("changed", "is_compatible"),
    [
        (lambda a, b=1, c=2: 0, True),
        (lambda a, b=2: 0, False),
        (lambda a, c=2, b=1: 0, False),
        (lambda a, *, b=1: 0, False),
        (lambda a, b=1, *, c: 0, False),
        (lambda x, b=1: 0, False),
    ],
)
def test_a_changed_signature_is_noticed(changed, is_compatible):
    assert accepts_old_calls(*map(interface._parameters, (lambda a, b=1: 0, changed))) == is_compatible


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
@pytest.mark.parametrize("listing", interface.LISTS)
def test_nothing_else_has_gone(release, listing):
    assert stored(release)[listing.__name__].keys() - set(listing()) == set()
