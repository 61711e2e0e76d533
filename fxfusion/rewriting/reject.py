"""A refusal that carries its reason."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Reject:
    """Falsy, so that a hook can say ``return condition or Reject("why")``."""

    reason: str

    def __bool__(self) -> bool:
        return False
