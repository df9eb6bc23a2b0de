"""The manual's Python runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from ptekit.backends.vulkan.operator_table import operator_table

PAGES = [Path("README.md"), *sorted(Path("docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=str)
def test_the_python_on_a_page_runs(page, tmp_path, monkeypatch, capsys):
    source = "\n".join(blocks(page, "python"))
    monkeypatch.chdir(tmp_path)
    exec(source, {"__name__": "manual"})
    assert "partitions      1" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_lead_to_a_page_and_heading(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+\.md)(?:#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_table_of_operators_is_current():
    assert Path("docs/vulkan-operators.md").read_text() == operator_table()
