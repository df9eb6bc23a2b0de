"""The manual's pages run from top to bottom and print what they show, and their links lead somewhere.

| Block | What the test does |
|---|---|
| One whose first line is a comment with a file's name | Writes that file |
| Other `python` | Runs it, in one namespace for the page |
| `console` | Runs each `$` command, and compares its output |
| `diff` | Applies it to the file that its first line names |
| Any other | Nothing: it needs Bazel, a download or a device, or shows a command's syntax |
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from ptekit.backends.micronpu import kernels
from ptekit.backends.vulkan.operator_table import operator_table
from ptekit.tests.support.commands import invoke
from ptekit.tests.support.processes import python

PAGES = [Path("README.md"), *sorted(Path("docs").glob("*.md"))]
BACKEND_GUIDE = Path("docs/start-backend.md")
# The `ptekit` command, which also finds the backends in the working directory, as in a checkout.
PTEKIT_IN_A_CHECKOUT = """
import os, runpy, ptekit.backends
ptekit.backends.__path__.append(os.path.abspath("backends"))
runpy.run_module("ptekit", run_name="__main__")
"""


def blocks(page):
    """Returns the language and the text of each code block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def is_runnable(page):
    return any(language in ("python", "console") for language, _ in blocks(page))


def assert_shows(shown, output, errors):
    """In `shown`, a line that is only `…` stands for any lines, and any other `…` for any text in a line."""
    lines = (
        r"(?:.*\n)*" if line == "…" else re.escape(line).replace("…", ".*") + "\n"
        for line in shown.splitlines()
    )
    assert re.fullmatch("".join(lines), output), output + errors


def ptekit_in_this_process(arguments):
    result = invoke(*arguments)
    return subprocess.CompletedProcess(arguments, result.exit_code, result.stdout, result.stderr)


def ptekit_in_a_checkout(arguments):
    """Runs in a new process, which sees the edits to a backend."""
    return python("-c", PTEKIT_IN_A_CHECKOUT, *arguments)


def run_transcript(transcript, run_ptekit):
    joined = transcript.replace("\\\n", "")
    for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", joined, re.MULTILINE):
        if command.startswith("ptekit "):
            result = run_ptekit(shlex.split(command)[1:])
        else:
            script = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}; {command}'
            result = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
        assert_shows(shown, result.stdout, result.stderr)
        expected_status = 1 if "MISMATCH" in shown else 0
        assert result.returncode == expected_status, result.stderr


def apply_diff(diff):
    header, *lines = diff.splitlines(keepends=True)
    path = Path(header.removeprefix("---").strip())
    old = "".join(line[1:] for line in lines if not line.startswith("+"))
    new = "".join(line[1:] for line in lines if not line.startswith("-"))
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


def follow(page_blocks, run_ptekit):
    namespace = {"__name__": "manual"}
    for language, text in page_blocks:
        if file_name := re.match(r"(?:#|//) (\w+\.\w+)\n", text):
            Path(file_name[1]).write_text(text)
        elif language == "python":
            exec(text, namespace)
        elif language == "console":
            run_transcript(text, run_ptekit)
        elif language == "diff":
            apply_diff(text)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if is_runnable(page) and page != BACKEND_GUIDE], ids=str
)
def test_a_page_runs_in_an_empty_folder(page, tmp_path, monkeypatch, capsys):
    page_blocks = blocks(page)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    # Several pages have a model.py.
    monkeypatch.delitem(sys.modules, "model", raising=False)
    follow(page_blocks, ptekit_in_this_process)
    if any("print(" in text for language, text in page_blocks if language == "python"):
        assert "partitions      1" in capsys.readouterr().out


def test_the_backend_guide_runs_in_a_checkout(tmp_path, monkeypatch):
    page_blocks = blocks(BACKEND_GUIDE)
    monkeypatch.chdir(tmp_path)
    Path("backends").mkdir()
    Path("backends/BUILD.bazel").touch()
    follow(page_blocks, ptekit_in_a_checkout)


def test_the_readmes_first_command_prints_what_it_shows(tmp_path, monkeypatch):
    """With seeded weights, which need no network. Equal ones are stored once, so the size differs."""
    command, shown = re.search(
        r"//:ptekit -- (.*?)\n.*?```\n(wrote.*?)size ", PAGES[0].read_text(), re.DOTALL
    ).groups()
    monkeypatch.chdir(tmp_path)
    transcript = f"$ ptekit {command} --random-weights\n{shown}warning …\nsize …\ntime …\n"
    run_transcript(transcript, ptekit_in_this_process)


@pytest.mark.parametrize("page", [*PAGES, Path("CONTRIBUTING.md")], ids=str)
def test_links_lead_to_a_page_and_heading(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        text = (page.parent / (target or page.name)).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_the_bazel_targets_that_a_page_runs_exist(page):
    for package, name in re.findall(r"bazel run //([\w/]*):(\w+)", page.read_text()):
        assert f'name = "{name}"' in Path(package, "BUILD.bazel").read_text()


def test_the_tables_of_operators_are_current():
    assert Path("docs/vulkan-operators.md").read_text() == operator_table()
    assert kernels.RULES.markdown() in BACKEND_GUIDE.read_text()
