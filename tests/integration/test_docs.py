"""The examples in the docs run, the links resolve, and the API reference is complete."""

import re
import shlex
import subprocess
from pathlib import Path

import jax
import pytest

from docs import build_api
from fhjax.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDES = [page for page in PAGES if page.name != "api.md"]  # its examples are doctests


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def find_invocations(program, scripts):
    lines = "".join(scripts).replace("\\\n", " ").splitlines()
    commands = (shlex.split(line, comments=True) for line in lines)
    return [tokens[1:] for tokens in commands if tokens and Path(tokens[0]).name == program]


def find_fhjax_commands(page):
    return find_invocations("fhjax", find_code_blocks(page, "sh"))


def get_make_recipe(arguments):
    command = ["make", "--dry-run", *arguments]
    return subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in GUIDES if find_code_blocks(page, "python") or find_fhjax_commands(page)],
    ids=lambda page: page.name,
)
def test_page_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.enable_x64(False):
        exec(
            compile("\n".join(find_code_blocks(page, "python")), page.name, "exec"),
            {"__name__": "docs"},
        )
        for arguments in find_fhjax_commands(page):
            main(arguments)


@pytest.mark.slow
def test_make_targets_exist_and_their_sweeps_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipes = [
        get_make_recipe(call)
        for page in PAGES
        for call in find_invocations("make", find_code_blocks(page, "sh"))
    ]
    for arguments in find_invocations("fhjax", recipes):
        main(arguments)
    assert (tmp_path / "runs/demo/results.nc").exists()


@pytest.mark.slow
def test_slurm_script_sweep_runs_in_one_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for page in PAGES:
        for program, *arguments in find_invocations("srun", find_code_blocks(page, "bash")):
            assert program == "fhjax"
            arguments.remove("--distributed")
            arguments[arguments.index("--seeds") + 1] = "2"
            main(arguments)


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_every_code_block_has_a_tested_language_and_command(page):
    python, shell, batch = (
        find_code_blocks(page, language) for language in ("python", "sh", "bash")
    )
    fences = re.findall(r"^[ >]*(?:```|~~~)", page.read_text(), re.MULTILINE)
    assert len(fences) == 2 * len(python + shell + batch)
    for scripts, programs in ((shell, {"fhjax", "make"}), (batch, {"srun"})):
        lines = "".join(scripts).replace("\\\n", " ")
        assert set(re.findall(r"^\s*([^#\s]+)", lines, re.MULTILINE)) <= programs


@pytest.fixture(scope="module")
def api_sections():
    return build_api.load_sections()


def test_api_reference_is_current(api_sections):
    is_current = (ROOT / "docs/api.md").read_text() == build_api.format_reference(api_sections)
    assert is_current, "a signature or a docstring has changed: run `make docs`"


def find_undocumented_parts(function):
    """Return the parameters that `Args:` omits, and "Returns:" if that section is missing."""
    parsed = function.docstring.parsed if function.docstring else ()
    sections = {section.kind.value: section.value for section in parsed}
    documented = {parameter.name.lstrip("*") for parameter in sections.get("parameters", ())}
    missing = [item.name for item in function.parameters if item.name not in documented]
    if "returns" not in sections and str(function.returns) != "None":
        missing.append("Returns:")
    return missing if parsed else ["docstring"]


def test_public_functions_document_their_arguments_and_results(api_sections):
    undocumented = {
        name: parts
        for items in api_sections.values()
        for name, item in items.items()
        if item.is_function and (parts := find_undocumented_parts(item))
    }
    assert not undocumented, undocumented


def test_relative_links_and_anchors_exist():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
                ]
                assert anchor in slugs, (page.name, anchor)
