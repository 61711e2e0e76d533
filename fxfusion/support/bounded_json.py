"""Reads JSON that anyone may have written, within limits on its nesting and its numbers."""

from __future__ import annotations

import json
import math
from typing import Any

from fxfusion.errors import brief

MAX_DEPTH = 100
MAX_DIGITS = 100


def parse_json(text: str | bytes, **hooks: Any) -> Any:
    """As ``json.loads``. A limit that is passed is a ValueError too, with a short message."""
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} deep")
    try:
        document = json.loads(text, parse_int=_whole, parse_float=_finite, parse_constant=_finite, **hooks)
    except RecursionError:
        raise too_deep from None
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        holders = [item for item in level if isinstance(item, (list, dict))]
        if not holders:
            return document
        level = [
            item for holder in holders for item in (holder.values() if isinstance(holder, dict) else holder)
        ]
    raise too_deep


def _whole(digits: str) -> int:
    if len(digits.lstrip("-")) > MAX_DIGITS:
        raise ValueError(f"it has a number of more than {MAX_DIGITS} digits")
    return int(digits)


def _finite(digits: str) -> float:
    if not math.isfinite(number := float(digits)):
        raise ValueError(f"the number {brief(digits)} is not finite")
    return number
