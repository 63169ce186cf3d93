"""The manual stays true: its examples run, its links lead somewhere, and the errors that it quotes exist.

A block fenced as `python` runs, after those above it on its page. One fenced as `py` is an excerpt.
"""

import ast
import re
import runpy
from pathlib import Path

import pytest
import torch

import kcompile

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def named(page):
    return page.name


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=named)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kcompile.profiling.measuring._SECONDS", 0)
    script = tmp_path / "example.py"
    script.write_text("\n".join(EXAMPLE.findall(page.read_text())))
    runpy.run_path(str(script), {"torch": torch, "kcompile": kcompile})


@pytest.mark.parametrize("page", PAGES, ids=named)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert not [target for target in targets if not (page.parent / target).exists()]


@pytest.mark.parametrize("page", PAGES, ids=named)
def test_links_lead_to_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.+)$", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_index_of_errors_quotes_real_messages():
    trees = (
        ast.parse(file.read_text()) for folder in ("compiler", "backends") for file in ROOT.glob(f"{folder}/**/*.py")
    )
    strings = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    quoted = re.findall(r"^\| \*(.+?)\* \|", (ROOT / "docs" / "errors.md").read_text(), re.MULTILINE)
    phrases = [phrase.strip() for message in quoted for phrase in message.split("…")]
    assert len(quoted) > 20 and not [phrase for phrase in phrases if phrase not in strings]
