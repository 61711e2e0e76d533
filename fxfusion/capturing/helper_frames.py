"""Has export record the lines inside a model's helper functions too, and not only those inside ``forward``."""

from __future__ import annotations

import itertools
from traceback import StackSummary
from typing import Any

from torch.fx.proxy import TracerBase

from fxfusion.ir.provenance import LIBRARIES
from fxfusion.support.patching import Patches

_frames_in_forward = TracerBase._filter_traceback_frames


def _with_helpers(tracer: Any, stack: StackSummary) -> StackSummary:
    kept = {*map(id, _frames_in_forward(tracer, stack))}
    inside = itertools.dropwhile(lambda frame: id(frame) not in kept or frame.name != "forward", stack)
    own = {id(frame) for frame in inside if not frame.filename.startswith((*LIBRARIES, "<"))}
    return StackSummary.from_list([frame for frame in stack if id(frame) in kept or id(frame) in own])


WITH_HELPER_FRAMES = Patches({(TracerBase, "_filter_traceback_frames"): _with_helpers})
