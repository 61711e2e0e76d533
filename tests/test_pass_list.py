"""docs/passes.md holds one row for each pass. Run this file to write the page again from the docstrings."""

import inspect
from pathlib import Path

import fxfusion
from fxfusion.driver import runner  # noqa: F401 (it registers the built-in passes)
from fxfusion.pipeline.registry import registered_passes

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "passes.md"
MARK = "## Built in"


def table(infos):
    rows = ["| pass | stage | identity | conditions |", "|---|---|---|---|"]
    for info in sorted(infos, key=lambda info: info.stage):
        # An example is one file, which its own docstring describes.
        described = info.cls if info.builtin else inspect.getmodule(info.cls)
        text = inspect.getdoc(described).replace("|", "\\|").replace("*", "\\*").replace("``", "`")
        identity, conditions = (" ".join(paragraph.split()) for paragraph in text.split("\n\n")[:2])
        rows.append(f"| `{info.name}` | `{info.stage.name}` | {identity} | {conditions} |")
    return "\n".join(rows)


def listing():
    examples = fxfusion.load_passes(ROOT / "passes")
    known = registered_passes()
    builtin = table(info for info in known.values() if info.builtin)
    return f"{MARK}\n\n{builtin}\n\n## Examples in passes/\n\n{table(known[name] for name in examples)}\n"


def test_the_page_lists_every_pass_as_it_is_registered():
    assert MARK + PAGE.read_text().partition(MARK)[2] == listing()


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + listing())
