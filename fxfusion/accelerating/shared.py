"""What the parts of one accelerated model have in common."""

from __future__ import annotations

import threading
from typing import Any

from fxfusion.accelerating.postponed import Notes
from fxfusion.driver.runner import PassRunner


class Shared(threading.local):
    """The settings are the same in all threads. Each has its own account of the call that it is in."""

    wholly_eager = False
    calibrating = False  # calls run eagerly, and each part keeps its inputs
    notes: Notes | None = None  # while a postponed call runs

    def __init__(
        self, identity: object, settings: dict[str, Any], runner: PassRunner, progress: bool, dynamic: bool
    ) -> None:
        self.identity = identity  # stands for the model, and keeps nothing of it alive
        self.settings, self.runner, self.progress, self.dynamic = settings, runner, progress, dynamic
