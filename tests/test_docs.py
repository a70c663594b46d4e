"""The manual: its examples run, its links lead somewhere, and its reference is complete."""

import json
import re
import runpy
import typing
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from tfbayes.data.rows import limits
from tfbayes.diagnostics.verdict import Code
from tfbayes.formulas.terms import TERMS
from tfbayes.likelihoods.families import FAMILIES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# A block under a comment such as <!-- not run: the reason --> is only compiled.
BLOCK = re.compile(r"^(<!-- not run: .*? -->\n)?```python\n((?s:.*?))^```$", re.MULTILINE)


def read(path):
    return path.read_text(encoding="utf-8")


def each(name, paths):
    return pytest.mark.parametrize(name, paths, ids=[path.name for path in paths])


@pytest.mark.example
@each("page", [page for page in PAGES if BLOCK.search(read(page))])
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = read(page), {"__name__": "__main__"}
    try:
        for block in BLOCK.finditer(text):
            # Padded, so that a traceback shows the page's own line numbers.
            padding = "\n" * text.count("\n", 0, block.start(2))
            code = compile(padding + block[2], str(page), "exec")
            if not block[1]:
                exec(code, namespace)
    finally:
        plt.close("all")
        FAMILIES.pop("laplace", None)  # The rows that contributing.md adds.
        TERMS.pop("fourier", None)


@each("page", PAGES + NOTEBOOKS)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", read(page)):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(linked).lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [k.name for k in PAGES[1:] if f"({k.relative_to(ROOT)})" not in read(PAGES[0])] == []


@each("page", PAGES + NOTEBOOKS)
def test_nothing_says_to_install_the_bare_name(page):
    assert not re.search(r"pip install( -\S+)* ['\"]?tfbayes(?!\S* @)", read(page))


def test_the_reference_is_what_the_docstrings_give():
    render = runpy.run_path(ROOT / "docs" / "make_api.py")["render"]
    assert read(ROOT / "docs" / "api.md") == render(), "make api-docs"


def test_the_stated_limits_of_a_stream_are_the_real_ones():
    page = " ".join(read(ROOT / "docs" / "keras.md").split())
    assert f"Up to {limits.RESIDENT_BYTES >> 20} MB it is held in memory" in page
    assert f"a fair sample of up to {limits.MOST_SAMPLED:,}" in page
    assert f"windows of {limits.WINDOW_BYTES >> 20} MB" in page


def test_every_verdict_code_is_explained():
    page = read(ROOT / "docs" / "verdicts.md")
    assert [code for code in typing.get_args(Code) if f"`{code}`" not in page] == []


@each("notebook", NOTEBOOKS)
def test_notebooks_hold_no_outputs(notebook):
    assert not any(cell.get("outputs") for cell in json.loads(read(notebook))["cells"])
