"""The README and the docs keep up with the code: their examples run, and their references are complete."""

import importlib
import inspect
import re
import sys
import types
from pathlib import Path

import pytest

from fxfusion.cli import main

ROOT = Path(__file__).parent.parent
# The recipes name downloads. tests/accelerating/test_recipes.py runs them.
PAGES = [*sorted(ROOT.glob("*.md")), *sorted({*(ROOT / "docs").rglob("*.md")} - {ROOT / "docs/recipes.md"})]
EXTRAS = {"torchvision", "timm", "transformers", "onnx", "onnxruntime", "onnxscript"}
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def python_code(page):
    """The page's blocks as one program, each on the lines that it has in the page."""
    text, code = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code


def missing_extra(error):
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
            return error.name
        error = error.__cause__
    return None


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_code(page)], ids=lambda page: str(page.relative_to(ROOT))
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    # pickle, dataclasses and inspect look a class's module and source up by name.
    module = types.ModuleType("docs_" + re.sub(r"\W", "_", page.stem))
    source = tmp_path / f"{module.__name__}.py"
    module.__file__ = str(source)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    code = python_code(page)
    source.write_text(code, encoding="utf-8")
    try:
        exec(compile(code, str(source), "exec", dont_inherit=True), vars(module))
    except Exception as error:
        if extra := missing_extra(error):
            pytest.skip(f"{page.name} needs {extra}")
        raise


def api_entries(module_name):
    """The name and the parameter list, if there is one, of each row in the module's part of the reference."""
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    sections = [part for part in text.split("\n## ") if module_name == section_module(part)]
    tables = [table for part in sections for table in part.split("\n\n") if table.startswith("| name |")]
    return dict(re.findall(r"^\| `(\w+)(\(.*?\))?` \|", "\n".join(tables), re.MULTILINE))


def section_module(section):
    return section.split("`")[1] if section.startswith("`") else "fxfusion"


@pytest.mark.parametrize("module_name", ["fxfusion", "fxfusion.testing", "fxfusion.dataflow"])
def test_the_api_reference_has_every_public_name_and_its_parameters(module_name):
    module, entries = importlib.import_module(module_name), api_entries(module_name)
    assert sorted(entries) == sorted(module.__all__)
    for name, parameters in entries.items():
        if parameters:
            written = re.findall(r"(?:^\(|, )\**(\w+)", parameters)
            assert written == list(inspect.signature(getattr(module, name)).parameters), name


def test_the_command_line_page_has_every_command_and_option():
    words = set(re.findall(r"[\w-]+", (ROOT / "docs/cli.md").read_text(encoding="utf-8")))
    for name, command in main.commands.items():
        flags = {flag for each in command.params for flag in each.opts if flag.startswith("-")}
        assert {name, *flags} <= words
