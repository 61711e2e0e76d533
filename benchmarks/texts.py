"""Real prose, from Python's own documentation."""

from __future__ import annotations

import random
import re
from pydoc_data.topics import topics


def paragraphs() -> list[str]:
    """Those that are prose, in a fixed random order."""
    found = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    prose = sorted(each for each in found if re.fullmatch(r"[A-Z][\w ,.;()’\"-]{250,}\.", each))  # noqa: RUF001
    return random.Random(0).sample(prose, len(prose))
