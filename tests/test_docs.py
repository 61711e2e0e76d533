"""Every Python block of the README and the docs runs, in order, in one namespace for each page."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXTRAS = {"torchvision", "timm", "transformers", "onnx", "onnxruntime", "onnxscript", "hypothesis"}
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
