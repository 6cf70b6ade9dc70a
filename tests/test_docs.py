"""The docs' snippets run, what they name exists, and their tables match the stored results."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import family_table
import pytest
import torch
from doc_commands import PROGRAM, ROOT, STAND_INS, check_command, check_names, commands_in
from doc_programs import run_program
from markdown_it import MarkdownIt
from sparse_models import GROUPED_MODELS, MODELS

from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.moe.menu import FORWARD
from sparsemesh.sim import load_topology
from sparsemesh.trial.models import TINY, outline

PAGES = {
    page: MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    for pattern in ("*.md", "docs/**/*.md", "examples/*.md")
    for page in sorted(ROOT.glob(pattern))
}
BLOCKS = {
    f"{page.relative_to(ROOT)}:{token.map[0] + 1}": (token.info, token.content)
    for page, tokens in PAGES.items()
    for token in tokens
    if token.type in ("fence", "code_block")
}
CHECKED = ("python", "sh", "yaml", "json", "cpp", "mermaid")
OUTPUT = "text"

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(language):
    chosen = {where: code for where, (kind, code) in BLOCKS.items() if kind == language}
    return pytest.mark.parametrize("code", chosen.values(), ids=list(chosen))


def inline(page, *kinds):
    return [child for token in PAGES[page] for child in token.children or () if child.type in kinds]


def examples_in_help(command=PROGRAM):
    yield from re.findall(r"Example: (.*)", command.help or "")
    for inner in getattr(command, "commands", {}).values():
        yield from examples_in_help(inner)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shell = outline(TINY)
    type(shell)(shell.config).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def folder(tmp_path, monkeypatch, plain_cpu):
    """The reader's working folder."""
    monkeypatch.chdir(tmp_path)
    for name, text in STAND_INS.items():
        Path(name).write_text(text)
    Path("examples").symlink_to(ROOT / "examples")
    Path("benchmarks/results").mkdir(parents=True)
    return tmp_path


def test_no_block_escapes():
    others = {where: kind for where, (kind, _) in BLOCKS.items() if kind not in (*CHECKED, OUTPUT)}
    assert not others, f"fence these as one of {', '.join(CHECKED)}, or as {OUTPUT} if they are output"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("page", sorted({where.split(":")[0] for where in BLOCKS if BLOCKS[where][0] == "python"}))
def test_python_runs(page, model, folder, monkeypatch):
    """A page's programs run in order and in one folder, so one may open what an earlier one saved."""
    for where, (kind, code) in BLOCKS.items():
        if kind == "python" and where.startswith(f"{page}:"):
            if "@triton.jit" in code and not torch.cuda.is_available():
                monkeypatch.setenv("TRITON_INTERPRET", "1")
            run_program(code, f"line_{where.split(':')[1]}.py", model)


@blocks("sh")
def test_commands_are_accepted(code, model, folder, monkeypatch):
    for words in commands_in(code):
        check_command(words, model, monkeypatch)


@pytest.mark.parametrize("line", sorted(set(examples_in_help())))
def test_the_example_in_a_help_is_accepted(line, model, folder, monkeypatch):
    check_command(*commands_in(line), model, monkeypatch)


@pytest.mark.parametrize(
    "line",
    [
        "sparsemesh tune --shapes 64,32,4,2",
        "sparsemesh tune --shape 64,32",
        "sparsemesh simulate plain.py --topology h100-9",
        "torchrun --nproc-per-node 2 -m sparsemesh check ring --ranks 3",
        "export SPARSEMESH_MOE_FWD_CONFIG=fastest",
        "python benchmarks/none.py",
        "make tests",
    ],
)
def test_a_planted_mistake_is_caught(line, model, folder, monkeypatch):
    with pytest.raises((AssertionError, ValueError)):
        check_command(*commands_in(line), model, monkeypatch)


@blocks("yaml")
def test_a_topology_loads(code, tmp_path):
    if code.startswith("# sft.yaml"):
        pytest.skip("tests/cli/test_run.py trains with this one")
    (tmp_path / "ours.yaml").write_text(code)
    assert load_topology(tmp_path / "ours.yaml").devices > 1


@blocks("json")
def test_a_tuning_table_loads(code, tmp_path):
    gpu = TYPICAL_GPUS[json.loads(code)["arch"]]
    (file := FORWARD.table_file(tmp_path, gpu)).path.write_text(code)
    assert file.read().rows()[0]["config"] in FORWARD.menu(gpu)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@blocks("cpp")
def test_cpp_compiles(code):
    subprocess.run(["g++", "-fsyntax-only", "-xc++", "-include", "stddef.h", "-"], input=code, text=True, check=True)


@blocks("mermaid")
def test_a_diagram_draws_only_imports_that_there_are(code):
    boxes = re.findall(r"subgraph (\w+).*?\n(.*?)^ *end$", code, re.DOTALL | re.MULTILINE)
    members = {box: re.findall(r"^ *(\w+)\[", inside, re.MULTILINE) for box, inside in boxes}
    arrows = re.findall(r"^ *(\w+) --> (.*)", code, re.MULTILINE)
    assert len(arrows) == code.count("-->") > 0
    for start, ends in arrows:
        files = (
            path for name in members.get(start, [start]) for path in (ROOT / "src/sparsemesh" / name).rglob("*.py")
        )
        imported = {name for path in files for name in re.findall(r"from sparsemesh\.(\w+)", path.read_text())}
        assert {name for end in ends.split(" & ") for name in members.get(end, [end])} <= imported, start


@every_page
def test_commands_in_the_text_exist(page):
    for span in inline(page, "code_inline"):
        if found := re.search(r"(?:^|-m )sparsemesh (.*)", span.content):
            check_names(found[1].split())


@every_page
def test_links_lead_somewhere(page):
    for link in inline(page, "link_open", "image"):
        name, _, anchor = (address := link.attrs.get("href") or link.attrs["src"]).partition("#")
        if "://" not in name:
            target = (page.parent / name).resolve() if name else page
            assert target.exists(), address
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in (re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings), address


def test_the_table_of_families_has_only_cells_that_a_sweep_holds():
    table, sparse = family_table.read(), {*MODELS, *GROUPED_MODELS}
    assert table.keys() == {*family_table.expert_rows(), *sparse}
    assert {family for family, cells in table.items() if cells[family_table.SPARSE]} == sparse


def test_a_cell_that_a_sweep_contradicts_is_caught():
    with pytest.raises(AssertionError, match="make families"):
        family_table.hold(family_table.CP, {"llama4": True})


def test_the_tables_are_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["update_docs.py", "--check"])
    runpy.run_path(str(ROOT / "benchmarks" / "update_docs.py"), run_name="__main__")  # It exits if one is not.
