"""The docs' links and source paths exist, and the export examples run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCE_FOLDERS = r"\.ci|benchmarks|builder|examples|graph_passes|plugins|scripts|src|tests"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_resolve(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


@each_page
def test_source_paths_exist(page):
    # A capital letter marks a placeholder, as in plugins/ops/NAME/.
    paths = re.findall(rf"(?<![\w/-])(?:{SOURCE_FOLDERS})/[\w/.]*\w", page.read_text())
    assert [path for path in paths if path.islower() and not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme] == []


@pytest.mark.slow
@pytest.mark.rtx
def test_the_export_examples_run(tmp_path, monkeypatch):
    pytest.importorskip("onnxscript", reason="the torch extra is not installed")
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/exporting.md").read_text()
    exec("\n".join(re.findall("```python\n(.*?)```", page, re.DOTALL)), {"__name__": "example"})
    assert {"block.engine", "block.onnx.data", "loss.onnx"} <= {f.name for f in tmp_path.iterdir()}
