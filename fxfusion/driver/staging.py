"""The order in which the passes of a run take their turns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from fxfusion.ir.graph import Graph
from fxfusion.pipeline.passes import CustomPassStage
from fxfusion.pipeline.stages import ActivePass, run_until_stable
from fxfusion.shapes.propagation import complete


def run_stage(
    stage: CustomPassStage,
    graph: Graph,
    passes: Sequence[ActivePass],
    clean_up: Collection[ActivePass],
    turn: Callable[[ActivePass], bool],
) -> None:
    """``turn`` lets a pass sweep the graph, and says whether that changed it."""
    own = [active for active in passes if active.info.stage is stage and active not in clean_up]
    if stage is CustomPassStage.BUILTIN_FUSION:
        own += clean_up  # each fusion leaves things behind that would hide the next
    run_until_stable(graph, own, turn)
    if stage is CustomPassStage.BEFORE_INFER_SHAPE:
        for part in graph.with_bodies():
            complete(part)
        return  # folding now would hide `x @ w.T` or `1 + w` from a pattern that is written like the model
    run_until_stable(graph, [*clean_up], turn)
    if stage is CustomPassStage.AFTER_INFER_SHAPE:
        # A second turn, for the patterns that only match once the graph is clean.
        run_until_stable(graph, own, turn)
        run_until_stable(graph, [*clean_up], turn)
