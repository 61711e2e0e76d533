"""Runs the passes of each stage until the graph is stable."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Callable, Hashable, Sequence

from torch import fx

from fxfusion.errors import FxFusionError, PassError
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import exact_key
from fxfusion.ir.ops import op_name
from fxfusion.ir.traits import declarations
from fxfusion.patterns.search import CompiledPattern
from fxfusion.pipeline.passes import CustomPassStage, PassContext, PatternFusionPass
from fxfusion.pipeline.registry import PassInfo
from fxfusion.rewriting.records import PassReport
from fxfusion.rewriting.session import Ledger, Session
from fxfusion.shapes.propagation import refresh_strides

logger = logging.getLogger("fxfusion")

MAX_ROUNDS = 200
MAX_GROWTH = 20  # how many times larger the graph may get once every pass has had two turns


class ActivePass:
    """A pass, instantiated for one run."""

    def __init__(self, info: PassInfo, report: PassReport, ledger: Ledger, context: PassContext) -> None:
        self.info = info
        cls = info.cls
        self.session = Session(
            report,
            ledger,
            info.builtin,
            recursive=cls.recursive,
            optional=cls.optional,
            tolerance=info.tolerance,
            steps=info.steps,
        )
        self.session.fusing = info.stage is CustomPassStage.BUILTIN_FUSION
        self.session.shapes_visible = info.stage is not CustomPassStage.BEFORE_INFER_SHAPE
        self.seen = -1  # the number of rewrites that had been made when it last started
        try:
            self.instance = cls.__new__(cls)
            self.instance.context = dataclasses.replace(context, stage=info.stage)
            self.instance.__init__()  # type: ignore[misc]
            if isinstance(self.instance, PatternFusionPass):
                _compile_patterns(self.instance, info)
        except FxFusionError:
            raise
        except Exception as error:
            raise PassError(f"{type(error).__name__}: {error}", info.name) from error

    def sweep(self, graph: Graph) -> bool:
        """One turn over the graph and its bodies. True if it changed anything."""
        session = self.session
        if self.seen == session.ledger.count:
            return False
        self.seen = session.ledger.count
        started, earlier = time.perf_counter(), session.report.effect_times
        try:
            for part in [part for part in graph.with_bodies() if self.info.name not in part.closed_to]:
                with session.working_on(part):
                    self.instance.sweep(part, session)
                refresh_strides(part)
        finally:
            session.report.seconds += time.perf_counter() - started
            for rewrite in session.report.rewrites[earlier:]:
                logger.debug("%s", rewrite)
        if made := session.ledger.count - self.seen:
            logger.info("%s: rewrites made: %d", self.info.name, made)
        return made > 0


_builtin_patterns: dict[tuple[type, Hashable], list[CompiledPattern]] = {}


def _compile_patterns(instance: PatternFusionPass, info: PassInfo) -> None:
    """A user's pattern may depend on the run's options. Ours never read ``self``, so they are traced only once."""
    key = info.cls, declarations()
    if key in _builtin_patterns:
        instance.compiled_patterns = _builtin_patterns[key]
    compiled = instance.compiled_patterns
    if info.builtin:
        _builtin_patterns[key] = compiled


def run_until_stable(graph: Graph, passes: Sequence[ActivePass], turn: Callable[[ActivePass], bool]) -> None:
    """``turn`` lets a pass sweep the graph, and says whether that changed it."""
    states: set[int] = set()
    settled_size = 0
    recent: list[list[str]] = []
    for round_number in range(MAX_ROUNDS):
        changed = [active.info.name for active in passes if turn(active)]
        if not changed:
            return
        recent.append(changed)
        if round_number >= 2:
            size, state = graph.call_count(), _fingerprint(graph)
            settled_size = settled_size or size + 100
            if state in states or size > MAX_GROWTH * settled_size:
                break
            states.add(state)
    names = list(dict.fromkeys(name for changed in recent[-2:] for name in changed))
    problem = "undo each other or never stop rewriting" if len(names) > 1 else "never stops rewriting"
    raise PassError(f"the graph does not settle: {' and '.join(names)} {problem}", names[0])


def _fingerprint(graph: Graph) -> int:
    """Equal for graphs of the same structure, whatever their nodes are named."""
    hashes: dict[fx.Node, int] = {}
    parts = list(graph.with_bodies())
    for part in parts:
        for node in part.fx.nodes:
            name = node.name if node.op == "placeholder" else op_name(node)
            hashes[node] = hash((name, exact_key(fx.map_arg((node.args, node.kwargs), hashes.__getitem__))))
    return hash(tuple(hashes[part.output] for part in parts))
