"""A `.pt2` is data. The payloads here only make a file in the test's own folder."""

import io
import json
import pickle
import sys
import zipfile
from collections import defaultdict, namedtuple
from pathlib import Path

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import ptekit
from ptekit.frontend.sources.models.archives import load_archive
from ptekit.tests.support.commands import assert_refused, result_of
from ptekit.tests.support.models import randn

# Python with no quotes, so that it fits anywhere.
TOUCH = "open(chr(114) + chr(97) + chr(110), chr(119))"
Pair = namedtuple("Pair", "left right")
pytree._register_namedtuple(Pair, serialized_type_name="archives_test.Pair")


class Touching:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)
        self.offset = torch.ones(4)

    def forward(self, x, *, mode):
        return {"y": self.layer(x) + self.offset}


@pytest.fixture(scope="module")
def entries():
    shapes = {"x": {0: Dim("n", max=8)}, "mode": None}
    program = torch.export.export(Plain(), (randn(3, 4),), {"mode": "fast"}, dynamic_shapes=shapes)
    torch.export.save(program, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def changed(entries, name, change):
    change(contents := json.loads(entries[name]))
    return {name: json.dumps(contents).encode()}


def in_program(change):
    return lambda entries: changed(entries, "models/model.json", change)


def replaced(old, new):
    def change(entries):
        text = json.dumps(json.loads(entries["models/model.json"]))
        assert old in text
        return {"models/model.json": text.replace(old, new).encode()}

    return change


def pickled(folder, key, name, contents):
    def change(entries):
        listing = f"data/{folder}/model_{folder}_config.json"
        entry = {"path_name": name, "use_pickle": True}
        return {
            **changed(entries, listing, lambda data: data["config"][key].update(entry)),
            f"data/{folder}/{name}": contents,
        }

    return change


def signature(**fields):
    return in_program(lambda data: data["graph_module"]["module_call_graph"][0]["signature"].update(fields))


def container(kind, context):
    leaf = {"type": None, "context": None, "children_spec": []}
    return json.dumps([1, {"type": kind, "context": context, "children_spec": [leaf]}])


def guard(text):
    return in_program(lambda data: data.update(guards_code=[text]))


def target(name):
    return replaced("torch.ops.aten.linear.default", name)


FACTORY = {"default_factory_module": "neighbour", "default_factory_name": "x", "dict_context": ["y"]}
ENUM = json.dumps([{"__enum__": True, "fqn": "neighbour:x", "name": "y"}])
CHANGES = {
    "samples": lambda _: {"data/sample_inputs/model.pt": saved(((Touching(),), {}))},
    "bare samples": lambda _: {"data/sample_inputs/model.pt": pickle.dumps(Touching(), 2)},
    "weight": pickled("weights", "layer.bias", "weight_9", saved(Touching())),
    "all weights": lambda _: {"data/weights/model.pt": saved({"layer.bias": Touching()})},
    "constant": pickled("constants", "offset", "tensor_9", saved(Touching())),
    "opaque object": pickled("constants", "offset", "opaque_obj_0", pickle.dumps(Touching())),
    "custom object": pickled("constants", "offset", "custom_obj_0", b""),
    "compiled model": lambda _: {"data/aotinductor/model/model.so": b""},
    "size": replaced('"expr_str": "', f'"expr_str": "{TOUCH} and '),
    "string in a size": replaced('"expr_str": "', f'"expr_str": "Max(1, \'{TOUCH}\') and '),
    "guard": guard(TOUCH),
    "method in a guard": guard("L['x'].numpy().tofile(L['mode'])"),
    "module in a guard": guard("torch.os.getcwd()"),
    "constant input": replaced('"fast"', f"\"' + str({TOUCH}) + '\""),
    "parameter": signature(forward_arg_names=[f"x={TOUCH}", "mode=0"]),
    "keyword": replaced("mode\\\\", f"mode={TOUCH}\\\\"),
    "name of a weight": replaced('"layer.bias"', json.dumps(f'layer.0", {TOUCH}) #')),
    "defaultdict": signature(out_spec=container("collections.defaultdict", FACTORY)),
    "enum": signature(out_spec=container("builtins.dict", ENUM)),
    "function": target("torch.os.getcwd"),
    "library": target("torch.ops.load_library.__call__"),
    "operator on files": target("torch.ops.aten.from_file.default"),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("neighbour.py").write_text(TOUCH)


def write(entries, prefix="m/"):
    with zipfile.ZipFile("m.pt2", "w") as archive:
        for name, contents in entries.items():
            archive.writestr(prefix + name, contents)


@pytest.mark.parametrize("change", CHANGES)
def test_no_code_runs(entries, folder, change):
    write(entries | CHANGES[change](entries))
    assert_refused("could run code", "explain", "m.pt2")
    assert not Path("ran").exists()


def test_the_same_file_loads_unchanged(entries, folder):
    write(entries)
    assert result_of("explain", "m.pt2")["cpu_operators"] == []


def test_the_earlier_layout(entries, folder):
    program = entries["models/model.json"]
    version = json.loads(program)["schema_version"]
    earlier = {
        "version": f"{version['major']}.{version['minor']}",
        "serialized_exported_program.json": program,
        "serialized_state_dict.pt": saved(dict(Plain().named_parameters())),
        "serialized_constants.pt": saved({"offset": torch.ones(4)}),
        "serialized_example_inputs.pt": entries["data/sample_inputs/model.pt"],
    }
    write(earlier, prefix="")
    assert load_archive(Path("m.pt2")).module()(randn(2, 4), mode="fast")["y"].shape == (2, 4)
    hostile = {
        "serialized_constants.pt": saved({"offset": Touching()}),
        "serialized_exported_program.json": CHANGES["size"](entries)["models/model.json"],
    }
    for name, contents in hostile.items():
        write(earlier | {name: contents}, prefix="")
        assert_refused("could run code", "explain", "m.pt2")
    assert not Path("ran").exists()


class Varied(torch.nn.Module):
    """Its inputs have the names of fields in PyTorch's schema."""

    def forward(self, target, name, *, metadata):
        torch._check(target.shape[0] % 2 == 0, lambda: "the model's rows come in pairs")
        with torch.no_grad():
            rows = target[: target.shape[0] // 2] * (target.shape[0] / 3) ** 0.5
        chosen = torch.cond(name["a b"].sum() > 0, torch.sin, torch.cos, (name["a b"],))
        return defaultdict(list, {"it's": rows + metadata, "found": chosen.nonzero()})


def test_ordinary_programs_load(folder):
    args, kwargs = (randn(6, 4), {"a b": randn(3)}), {"metadata": 2.5}
    shapes = {"target": {0: Dim.DYNAMIC(max=16)}, "name": {"a b": None}, "metadata": None}
    program = torch.export.export(Varied(), args, kwargs, dynamic_shapes=shapes)
    for each in (program, program.run_decompositions()):
        torch.export.save(each, "m.pt2")
        loaded = load_archive(Path("m.pt2"))
        assert_close(loaded.example_inputs, (args, kwargs))
        assert_close(loaded.module()(*args, **kwargs)["it's"], Varied()(*args, **kwargs)["it's"])


class Swap(torch.nn.Module):
    def forward(self, pair):
        return Pair(pair.right.relu(), pair.left + 1)


def test_named_tuples_load_without_their_module(folder, monkeypatch):
    pair = Pair(randn(2, 4), randn(3, 4))
    monkeypatch.setattr(Pair, "__module__", "neighbour")
    with monkeypatch.context() as exporting:
        exporting.setitem(sys.modules, "neighbour", type("Module", (), {"Pair": Pair}))
        torch.export.save(torch.export.export(Swap(), (pair,)), "m.pt2")
    monkeypatch.delitem(pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE, "archives_test.Pair")
    result_of("export", "m.pt2", "-o", "m.pte", "--verify")
    with ptekit.load("m.pte") as program:
        assert_close(program(pair)._asdict(), Swap()(pair)._asdict())
    assert not Path("ran").exists()
