"""docs/passes.md holds one entry for each pass. Run this file to write the page again from the docstrings."""

import inspect
import itertools
import re
import textwrap
from pathlib import Path

import fxfusion
from fxfusion.driver import runner  # noqa: F401 (it registers the built-in passes)
from fxfusion.pipeline.registry import registered_passes

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "passes.md"
MARK = "## Built in"


def entries(infos):
    lines = []
    for stage, group in itertools.groupby(
        sorted(infos, key=lambda info: info.stage), lambda info: info.stage
    ):
        lines.append(f"### `{stage.name}`")
        lines += map(entry, group)
    return "\n\n".join(lines)


def entry(info):
    # An example is one file, which its own docstring describes.
    described = info.cls if info.builtin else inspect.getmodule(info.cls)
    text = inspect.getdoc(described).replace("*", "\\*").replace("``", "`")
    identity, conditions = (" ".join(paragraph.split()) for paragraph in text.split("\n\n")[:2])
    sentences = re.split(r"(?<=\.) (?=[A-Z])", conditions)
    return "\n".join([f"#### `{info.name}`\n", wrapped(identity), "", *(wrapped(x, "- ") for x in sentences)])


def wrapped(text, bullet=""):
    """No line starts with a sign, which Markdown would take for an item."""
    joined = re.sub(r" ([-+>]|\d+[.)]) ", "\0\\1 ", text)
    lines = textwrap.wrap(joined, 120 - len(bullet), break_long_words=False, break_on_hyphens=False)
    return bullet + f"\n{' ' * len(bullet)}".join(lines).replace("\0", " ")


def listing():
    examples = fxfusion.load_passes(ROOT / "passes")
    known = registered_passes()
    builtin = entries(info for info in known.values() if info.builtin)
    return f"{MARK}\n\n{builtin}\n\n## Examples in passes/\n\n{entries(known[name] for name in examples)}\n"


def test_the_page_lists_every_pass_as_it_is_registered():
    assert MARK + PAGE.read_text().partition(MARK)[2] == listing()


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + listing())
