"""How a hook says no: with a reason for the report, or silently."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Reject:
    """Falsy, so that a hook can say ``return condition or Reject("why")``."""

    reason: str

    def __bool__(self) -> bool:
        return False


class _Skip:
    """Falsy, like a Reject, but it leaves nothing in the report."""

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "SKIP"


SKIP = _Skip()
