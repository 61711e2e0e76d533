"""Every error that fxfusion raises, and the wording that they share."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Iterable


class FxFusionError(Exception):
    """The base of every fxfusion error."""


class CaptureError(FxFusionError):
    """The model cannot be turned into a graph."""


class InputError(FxFusionError):
    """The inputs do not fit the model, or the module that was built from it."""


class ConfigError(FxFusionError):
    """A pass class, a name, an ordering, a switch or another setting is wrong."""


class InferShapeError(FxFusionError):
    """An op rejects the shapes or dtypes of its operands."""


class EditError(FxFusionError):
    """An edit cannot be made. Nothing was changed."""


class PassError(FxFusionError):
    """A pass failed. Names the pass, the node and the model's source line."""

    def __init__(
        self,
        problem: str,
        pass_name: str | None = None,
        node: str | None = None,
        source: str | None = None,
        reproducer: str | None = None,
    ) -> None:
        where = f"pass {pass_name}" if pass_name else ""
        where += f" at node {node}" if node else ""
        where += f" ({source})" if source else ""
        super().__init__(f"{where.strip()}: {problem}" if where else problem)
        self.pass_name = pass_name
        self.node = node
        self.source = source
        self.reproducer = reproducer


class Refused(FxFusionError):
    """A rewrite must not happen. This becomes a rejection in the report."""


class Skipped(FxFusionError):
    """A hook answered SKIP. The match is forgotten."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known name, or nothing."""
    spellings: dict[str, str] = {}
    for candidate in known:
        spellings[candidate.lower()] = candidate
        spellings.setdefault(candidate.rpartition(".")[2].lower(), candidate)
    nearest = difflib.get_close_matches(shortened(name, 200).lower(), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""


def shortened(text: str, limit: int = 80) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-(limit // 2) :]}"


def brief(value: object) -> str:
    """A user's value as a message can hold it, however large it is."""
    speller = reprlib.Repr()
    speller.maxlevel, speller.maxstring = 2, 80
    try:
        return shortened(speller.repr(value))
    except ValueError:  # Python does not spell a number of thousands of digits
        return f"a huge {type(value).__name__}"


def first_line(error: BaseException) -> str:
    """torch's errors run to pages; their first line names the cause."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
