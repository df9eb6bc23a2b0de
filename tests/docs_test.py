"""The manual's snippets and commands run, with the output that it shows, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import ptekit
from ptekit.backends.cuda.toolchain import wheel_file
from ptekit.backends.vulkan.operator_table import operator_table
from ptekit.frontend.cli import commands

PAGES = [Path("README.md"), *sorted(Path("docs").glob("*.md"))]
WHEEL = wheel_file("executorch", "executorch")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def assert_prints(command, shown):
    """A line that is only `…` stands for any lines, and any other `…` for the rest of a line's text."""
    result = CliRunner().invoke(commands, shlex.split(command), catch_exceptions=False)
    lines = (
        r"(?:.*\n)*" if line == "…" else re.escape(line).replace("…", ".*") + "\n"
        for line in shown.splitlines()
    )
    assert re.fullmatch("".join(lines), result.stdout), result.stdout + result.stderr
    assert result.exit_code == ("MISMATCH" in shown)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=str)
def test_the_python_and_the_commands_on_a_page_run(page, tmp_path, monkeypatch, capsys):
    """A block that starts with a file's name is that file."""
    snippets, transcripts = blocks(page, "python"), "".join(blocks(page, "console"))
    files = {match[1]: block for block in snippets if (match := re.match(r"# (\w+\.py)\n", block))}
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name, source in files.items():
        Path(name).write_text(source)
        monkeypatch.delitem(sys.modules, Path(name).stem, raising=False)
    for command, shown in re.findall(r"^\$ ptekit (.*)\n((?:[^$].*\n)*)", transcripts, re.MULTILINE):
        assert_prints(command, shown)
    exec("\n".join(block for block in snippets if block not in files.values()), {"__name__": "manual"})
    assert "partitions      1" in capsys.readouterr().out


def test_the_readmes_first_command_prints_what_it_shows(tmp_path, monkeypatch):
    """With seeded weights, which need no network. Equal ones are stored once, so the size differs."""
    command, shown = re.search(
        r"//:ptekit -- (.*?)\n.*?```\n(wrote.*?)size ", PAGES[0].read_text(), re.DOTALL
    ).groups()
    monkeypatch.chdir(tmp_path)
    assert_prints(f"{command} --random-weights", shown + "warning …\nsize …\ntime …")


def test_the_cpp_loads_a_program(tmp_path):
    (source,) = blocks(Path("docs/deploying.md"), "cpp")
    (tmp_path / "main.cpp").write_text(source)
    # The wheel has no Vulkan runtime, so this program stays on the CPU.
    ptekit.lower(torch.nn.Sigmoid(), (torch.zeros(1, 3, 224, 224),), backend="demo").save(
        tmp_path / "model.pte"
    )
    includes = (f"-I{WHEEL}/include", f"-I{WHEEL}/include/executorch/runtime/core/portable_type/c10")
    libraries = (
        "-Wl,--no-as-needed",
        "-lexecutorch",
        "-lexecutorch_kernels_optimized",
        f"-L{WHEEL}/lib",
        f"-Wl,-rpath,{WHEEL}/lib",
    )
    command = (
        "g++",
        "-std=c++17",
        "-DC10_USING_CUSTOM_GENERATED_MACROS",
        "-DET_EVENT_TRACER_ENABLED",
        *includes,
        "main.cpp",
        *libraries,
    )
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.run("./a.out", cwd=tmp_path, capture_output=True, text=True).stdout == "0.5\n"


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_lead_to_a_page_and_heading(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        text = (page.parent / (target or page.name)).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
        ]


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_the_bazel_targets_that_a_page_runs_exist(page):
    for package, name in re.findall(r"bazel run //([\w/]*):(\w+)", page.read_text()):
        assert f'name = "{name}"' in Path(package, "BUILD.bazel").read_text()


def test_the_table_of_operators_is_current():
    assert Path("docs/vulkan-operators.md").read_text() == operator_table()
