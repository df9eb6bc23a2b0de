"""`ptekit inspect`, on our files, those of other exporters, and damaged ones."""

import json
import os
import random
import re
import shutil
import struct
import subprocess
import time
import tracemalloc
from dataclasses import asdict
from html.parser import HTMLParser

import pytest
import torch
from click.testing import CliRunner
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner as UpstreamPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from torch import nn

import ptekit
from ptekit.exir_ext.kernels import Needs
from ptekit.exir_ext.pte.files import PteFile, read_data_file
from ptekit.frontend.cli import commands
from ptekit.tests.support.executorch_reader import parse_pte
from ptekit.tests.support.models import Function, export, randn, seeded

X = randn(1, 3, 8, 8)
HOSTILE = '<script>document.title="run"</script><img src=x onerror=alert(1)>\x1b[2J'


def network():
    layers = seeded(
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
    )
    return Function(
        lambda m, x: (m.layers(x).atan() * m.total).sin() + m.total.add_(1),
        layers=layers,
        total=torch.ones(5),
    )


def run(*arguments):
    return CliRunner().invoke(commands, [str(each) for each in arguments], catch_exceptions=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pro gräms")
    ptekit.lower(export(network(), X, dynamic=[{2: 8}])).save(folder / "vulkan.pte")
    ptekit.lower(seeded(nn.Linear(8, 4)), (X,), "cuda", {"targets": "sm_80"}).save(folder / "cuda.pte")
    return folder


def test_a_vulkan_program(folder):
    result = run("inspect", folder / "vulkan.pte", "--json")
    data = json.loads(result.stdout)
    assert (result.exit_code, data["problems"]) == (0, [])
    assert sum(data["sizes"].values()) == data["size_bytes"] == (folder / "vulkan.pte").stat().st_size
    assert data["sizes"]["initial state"] >= 20
    (method,) = data["methods"]
    assert method["inputs"] == [
        {"type": "float32", "shape": [1, 3, 8, 8], "is_dynamic": True, "device": "cpu"}
    ]
    assert method["cpu_operators"] == {"aten::atan.out": 1, "aten::copy_": 1}
    facts = method["delegates"][0]["facts"]
    assert facts["calls"][0]["name"] == "et_vk.conv_with_clamp.default"
    assert facts["calls"][0]["result"].startswith("float32[1, 8, 6, 6] channels-packed texture")
    # The image, whose three channels are padded to four; the result; and the state, which is read later.
    assert facts["calls"][0]["live_bytes"] == 4 * (4 * 8 * 8 + 8 * 6 * 6 + 8)
    assert (
        "VulkanBackend  aten.sin.default -> float32[1, 5]"
        in run("inspect", folder / "vulkan.pte", "--calls").stdout
    )


def test_a_cuda_program_and_its_data_file(folder, tmp_path):
    text = run("inspect", folder / "cuda.pte").stdout
    assert "CudaBackend, for sm_80, with PTX" in text and "cuda.ptd (144 bytes)" in text
    assert re.search(r"planned +\d+ bytes on cpu, \d+ bytes on cuda:0", text)
    alone = ptekit.inspect(shutil.copy(folder / "cuda.pte", tmp_path))
    assert len(alone.external_data.missing) == 2 and "MISSING" in str(alone)


def test_other_exporters_programs(tmp_path):
    program = export(network().layers, X)
    exporters = {
        "upstream": lambda: to_edge_transform_and_lower(
            program, partitioner=[UpstreamPartitioner()]
        ).to_executorch(),
        "xnnpack": lambda: to_edge_transform_and_lower(
            program, partitioner=[XnnpackPartitioner()]
        ).to_executorch(),
        "cpu": lambda: to_edge(program).to_executorch(ExecutorchBackendConfig(external_constants=True)),
    }
    found = {}
    for name, exporter in exporters.items():
        (made := exporter()).save(str(tmp_path / f"{name}.pte"))
        made.write_tensor_data_to_file(tmp_path)
        found[name] = ptekit.inspect(tmp_path / f"{name}.pte")
        assert found[name].problems == []
    assert "et_vk.conv_with_clamp.default (1)" in str(found["upstream"])
    assert re.search(r"XnnpackBackend, \d+ bytes that ptekit cannot read", str(found["xnnpack"]))
    assert (len(found["cpu"].external_data.keys), found["cpu"].external_data.missing) == (4, [])


def test_a_target_that_an_upstream_program_does_not_fit(tmp_path):
    program = export(seeded(nn.Conv2d(3, 4, 3)), randn(1, 3, 3, 2500))
    upstream = to_edge_transform_and_lower(program, partitioner=[UpstreamPartitioner()]).to_executorch()
    (tmp_path / "upstream.pte").write_bytes(upstream.buffer)
    result = run("inspect", tmp_path / "upstream.pte", "--target", "adreno6")
    assert result.exit_code == 1
    assert "aten.convolution.default, needs a 3D texture of 2498x1x1" in result.stdout
    assert "fits: no named target" in result.stdout
    ours = run("inspect", *ptekit.lower(program).save(tmp_path / "ours.pte"), "--target", "adreno6")
    assert (ours.exit_code, "adreno6: it fits" in ours.stdout) == (0, True)


@pytest.mark.parametrize(
    ("file", "target", "cause"),
    [
        ("vulkan.pte", "adreno9", "adreno8, mali, powervr"),
        ("cuda.pte", "mali", "has no delegate whose backend"),
    ],
)
def test_a_bad_target(folder, file, target, cause):
    result = run("inspect", folder / file, "--target", target)
    assert result.exit_code == 2 and cause in result.stderr


def test_a_fault_of_the_runtime_is_found_in_an_upstream_program(tmp_path):
    program = export(nn.Conv2d(4, 4, 7, padding=3, groups=4), randn(1, 4, 8, 8))
    to_edge_transform_and_lower(program, partitioner=[UpstreamPartitioner()]).to_executorch().save(
        str(tmp_path / "m.pte")
    )
    result = run("inspect", tmp_path / "m.pte")
    assert result.exit_code == 1 and "wrong at its padded edges" in result.stderr


def test_an_operator_that_the_runtime_lacks_is_a_problem(folder, tmp_path):
    (tmp_path / "m.pte").write_bytes((folder / "vulkan.pte").read_bytes().replace(b"aten.sin.", b"aten.erf."))
    (problem,) = ptekit.inspect(tmp_path / "m.pte").problems
    assert "aten.erf.default: the runtime is not known to have this operator" in problem


@pytest.mark.parametrize("name", ["vulkan", "cuda"])
def test_our_reader_agrees_with_executorchs(folder, name):
    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items() if key != "processed"}
        return [plain(item) for item in value] if isinstance(value, list | bytes | bytearray) else value or []

    ours, theirs = PteFile.open(folder / f"{name}.pte"), parse_pte((folder / f"{name}.pte").read_bytes())
    (plan,), (expected,) = ours.program.execution_plan, theirs.program.execution_plan
    for delegate, other in zip(plan.delegates, expected.delegates, strict=True):
        assert ours.payload(delegate) == theirs.program.backend_delegate_data[other.processed.index].data
        for spec in delegate.compile_specs:
            spec.value = bytes(spec.value)
    assert plain(asdict(plan)) == plain(asdict(expected))
    assert ours.named_data.keys() == theirs.named_data.pte_data.keys()


def resident_bytes():
    with open("/proc/self/statm") as status:
        return int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_a_gigabyte_of_weights_is_not_read(tmp_path):
    """The last weight is made to claim a gigabyte, which is a hole in the file."""
    data = ptekit.lower(seeded(nn.Linear(333, 7, bias=False)), (randn(1, 333),)).buffer
    size = struct.pack("<Q", 333 * 7 * 4)
    path = tmp_path / "large.pte"
    path.write_bytes(data.replace(size, struct.pack("<Q", 1 << 30), 1))
    os.truncate(path, len(data) + (1 << 30))
    before = resident_bytes()
    file, found = PteFile.open(path), ptekit.inspect(path)
    assert found.sizes["VulkanBackend data"] == max(map(len, file.segments)) == 1 << 30
    assert resident_bytes() - before < 20 << 20


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "no such file"),
        (b"", "it is empty"),
        (b"PK\3\4 a zip", "not an ExecuTorch program"),
        (200, "cut short"),
        (-5, "cut short"),
    ],
)
def test_a_bad_file_is_named(folder, tmp_path, contents, message):
    if contents is not None:
        whole = (folder / "vulkan.pte").read_bytes()
        (tmp_path / "bad.pte").write_bytes(whole[:contents] if isinstance(contents, int) else contents)
    for command in (["inspect"], ["kernels"], ["verify", "timm:unread"]):
        result = run(command[0], tmp_path / "bad.pte", *command[1:])
        assert (result.exit_code, result.stdout) == (2, "")
        assert "bad.pte" in result.stderr and message in result.stderr


def corruptions(data, regions, count):
    chance = random.Random(0)
    for _ in range(count):
        damaged = bytearray(data)
        for _ in range(chance.choice([1, 1, 2, 8])):
            position = chance.randrange(*chance.choice(regions))
            word = chance.choice(
                [
                    b"\xff\xff\xff\x7f",
                    b"\xff" * 4,
                    bytes(4),
                    chance.randbytes(1),
                    bytes([chance.randrange(16)]),
                ]
            )
            damaged[position : position + len(word)] = word
        yield damaged


@pytest.mark.parametrize("name", ["vulkan.pte", "cuda.pte", "cuda.ptd"])
@pytest.mark.extended
def test_a_corrupt_file_never_hangs_crashes_or_takes_much_memory(folder, tmp_path, name):
    data, path = (folder / name).read_bytes(), tmp_path / name
    regions = [(0, len(data))]
    if name.endswith(".pte"):
        file = PteFile(data)
        payloads = [bytes(file.payload(each)) for each in file.program.execution_plan[0].delegates]
        regions = [
            (0, file.structure_size),
            *((data.index(each), data.index(each) + len(each)) for each in payloads),
        ]

    def read():
        if name.endswith(".ptd"):
            return read_data_file(path)
        found = ptekit.inspect(path)
        return found.html(), found.text(calls=True), json.dumps(found.as_dict()), Needs.of_files([path])

    refused, count = 0, int(os.environ.get("PTEKIT_CORRUPT_FILES", 200))
    tracemalloc.start()
    for damaged in corruptions(data, regions, count):
        path.unlink(missing_ok=True)
        path.write_bytes(damaged)
        start = time.process_time()
        try:
            read()
        except ptekit.PtekitError:
            refused += 1
        assert time.process_time() - start < 5
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20
    assert 0 < refused < count


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    ptekit.lower({HOSTILE: export(network(), X)}).save(folder / "m.pte")
    result = run("inspect", folder / "m.pte", "--html", folder / "m.html")
    assert result.exit_code == 0 and "\x1b" not in result.stdout
    return folder


def check_page(page, folder):
    assert HOSTILE in page.text
    assert {"script", "img", "link", "iframe"}.isdisjoint(tag for tag, _ in page.tags)
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert [attributes["class"] for tag, attributes in page.tags if tag == "svg"] == [
        "sizes",
        "memory",
        "graph",
    ]
    steps = ptekit.inspect(folder / "m.pte").methods[0].steps
    fills = [attributes["fill"] for tag, attributes in page.tags if tag == "rect" and "rx" in attributes]
    assert (
        len(fills) == len(steps)
        and len(set(zip(fills, (step.place for step in steps), strict=True))) == len(set(fills)) == 2
    )


def test_the_page_stands_alone_and_names_stay_text(hostile):
    check_page(Page((hostile / "m.html").read_text()), hostile)


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_page_in_a_browser(hostile):
    from PIL import Image

    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
    ]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={hostile / 'profile'}"]
    flags += [
        "--window-size=1100,2000",
        f"--screenshot={hostile / 'page.png'}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    # Chromium keeps a socket in TMPDIR, whose path must be short.
    environment = {
        name: value for name, value in os.environ.items() if name not in ("TMPDIR", "LD_LIBRARY_PATH")
    }
    command = ["chromium", *flags, "--dump-dom", (hostile / "m.html").as_uri()]
    shown = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=120, check=True
    ).stdout
    check_page(Page(shown), hostile)
    assert "<title>m.pte</title>" in shown
    areas = {
        colour: area for area, colour in Image.open(hostile / "page.png").convert("RGB").getcolors(1 << 20)
    }
    # The CPU's colour and the delegate's are both painted.
    assert areas[0xF7, 0xA0, 0x72] > 2000 and areas[0x8E, 0xC5, 0xF0] > 2000
