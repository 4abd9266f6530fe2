"""The README and the manual: their code runs, their links lead somewhere, their names exist."""

import ast
import inspect
import re
import runpy
from functools import reduce
from pathlib import Path

import pytest

import cktile_jit as ck

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
REFERENCE = runpy.run_path(str(DOCS / "make_api.py"))["page"]()


def pages(having=""):
    return [pytest.param(p, id=p.stem) for p in PAGES if having in p.read_text(encoding="utf-8")]


def code_of(text):
    """A page with all but its Python blanked out, so that errors give the page's line numbers."""
    parts = BLOCK.sub(lambda block: f"\0\n{block[1]}\0", text).split("\0")
    return "".join(part if i % 2 else "\n" * part.count("\n") for i, part in enumerate(parts))


def examples():
    """A page's blocks run as one script. The reference's run alone, as the docstrings have them."""
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        if page.name != "api.md" and "```python" in text:
            yield pytest.param(code_of(text), id=page.stem)
    imports, *entries = REFERENCE.split("\n### ")
    for entry in entries:
        for code in BLOCK.findall(entry):
            yield pytest.param(BLOCK.search(imports)[1] + code, id=entry.split("\n")[0])


@pytest.mark.filterwarnings("ignore:no GPU found")
@pytest.mark.parametrize("code", list(examples()))
def test_code_runs(code, tmp_path, monkeypatch):
    script = tmp_path / "example.py"
    assert code.strip()
    if re.search(r"(?m)^import torch$", code):
        pytest.importorskip("torch")
    script.write_text(code, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", pages())
def test_links_and_paths_exist(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))
    links = re.findall(r"\]\((?!\w+:)([^)#]+)", re.sub(r"`[^`]*`", "", prose))
    paths = re.findall(r"\b(?:examples|benchmarks|tests)/[\w/]+\.(?:py|ipynb|json)\b", prose)
    wanted = [page.parent / link for link in links] + [ROOT / path for path in paths]
    assert [path for path in wanted if not path.exists()] == []


@pytest.mark.parametrize("page", pages("`ck."))
def test_names_exist(page):
    for name in re.findall(r"`ck\.(\w+(?:\.\w+)*)", page.read_text(encoding="utf-8")):
        reduce(getattr, name.split("."), ck)


@ck.tile_kernel
def nothing():
    ck.full(ck.coalesced_distribution((64,), ck.float32, waves=1), 0, ck.float32)


def translations(page):
    """The code in the second column of a page's tables."""
    rows = re.findall(r"(?m)^\|[^|]*\|([^|]*)\|", (DOCS / page).read_text(encoding="utf-8"))
    return [code for cell in rows for code in re.findall(r"`([^`]+)`", cell)]


@pytest.mark.parametrize("page", ["from-ck.md", "from-triton.md"])
def test_tables_lead_to_real_names(page):
    owners = {
        "ck": ck,
        "kernel": ck.Kernel,
        "compiled": nothing.compile(target="gfx942"),
        "mma": ck.WaveWiseMma,
        "policy": ck.DefaultTranspose,
        "shape": ck.Generic2dBlockShape,
        "tile": ck.DistributedTensor,
        "view": ck.TensorView,
        "window": ck.TileWindow,
    }
    checked = 0
    for code in translations(page):
        source = code.removeprefix("@").removeprefix("with ")
        for node in ast.walk(ast.parse(f"{source}: ..." if source.startswith("for ") else source)):
            match node:
                case ast.Attribute(ast.Name(owner), name) if owner in owners:
                    fields = getattr(owners[owner], "__annotations__", ())
                    assert hasattr(owners[owner], name) or name in fields, code
                    checked += 1
                case ast.Call(ast.Attribute(ast.Name(owner), name), _, named) if owner in owners:
                    keywords = dict.fromkeys(keyword.arg for keyword in named)
                    inspect.signature(getattr(owners[owner], name)).bind_partial(**keywords)
    assert checked > 40


def test_the_reference_has_every_public_name_with_its_parameters():
    public = {f"ck.{name}": getattr(ck, name) for name in ck.__all__}
    for module in ("ops", "pipelines", "timing"):
        names = getattr(ck, module).__all__
        found = {name: getattr(getattr(ck, module), name) for name in names if name not in dir(ck)}
        public |= {f"ck.{module}.{name}": thing for name, thing in found.items()}
    for name, thing in public.items():
        assert re.search(rf"{re.escape(name)}\b", REFERENCE), name
        if inspect.isfunction(thing):
            spelled = re.search(rf"py\n{re.escape(name)}(\(.*?)\n```", REFERENCE, re.DOTALL)
            (function,) = ast.parse(f"def f{spelled[1]}: ...").body
            listed = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
            assert listed == set(inspect.signature(thing).parameters), name


def test_every_entry_of_the_reference_has_a_description():
    bare = re.findall(r"(?m)^### (.*)\n\n```py\n[^`]*```\n(?!\n[^#-])", REFERENCE)
    assert bare == []


def test_the_site_has_every_page():
    listed = re.findall(r"[\w-]+\.md", (ROOT / "mkdocs.yml").read_text())
    assert sorted(listed) == sorted(page.name for page in DOCS.glob("*.md"))
