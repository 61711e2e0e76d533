"""The three kinds of pass that users subclass."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar

from fxfusion.errors import ConfigError, PassError, Refused, Skipped
from fxfusion.ir import versions
from fxfusion.ir.graph import Graph
from fxfusion.patterns.match import Match
from fxfusion.patterns.search import CompiledPattern
from fxfusion.patterns.state import PatternMatcherConfig
from fxfusion.patterns.traced import trace_pattern
from fxfusion.pipeline.pattern_sweep import PatternSweep
from fxfusion.rewriting.boundary import boundary_of, is_named_with_effects
from fxfusion.rewriting.session import Session
from fxfusion.shapes.conditions import where_true
from fxfusion.support.reject import SKIP, Reject
from fxfusion.support.torch_internals import GuardOnDataDependentSymNode, NewGuardError


class CustomPassStage(enum.IntEnum):
    """Stages run once each, in this order. InferShape comes between the first two."""

    BEFORE_INFER_SHAPE = 0
    AFTER_INFER_SHAPE = 1
    BUILTIN_FUSION = 2
    AFTER_BUILTIN_FUSION = 3
    AFTER_GRAPH_OPTIMIZE = 4


@dataclass(frozen=True)
class PassContext:
    options: Mapping[str, Any] = field(default_factory=dict)
    stage: CustomPassStage = CustomPassStage.AFTER_INFER_SHAPE
    target: str = "portable"
    frozen: bool = False
    tune: bool = False
    precision: str | None = None
    calibration: Any = None  # under an error budget, the Calibration


class FusionBasePass:
    """A pass over the whole graph. Implement ``run``, and write through SubgraphRewriter."""

    context: PassContext = PassContext()
    recursive: ClassVar[bool] = False  # whether the pass may match nodes that one of its own rewrites made
    optional: ClassVar[bool] = False  # whether tune=True keeps a rewrite only where it measures faster

    def run(self, graph: Graph) -> Any:
        """May return Reject(why) to have the report say why the pass does not apply to this graph."""
        raise NotImplementedError

    @classmethod
    def check_definition(cls) -> None:
        if cls.run is FusionBasePass.run:
            raise ConfigError(f"{cls.__name__} must define run(self, graph)")

    def sweep(self, graph: Graph, session: Session) -> None:
        """Called by the runner, once for each round."""
        _sweep(partial(self.run, graph), graph, session)


def _sweep(run: Callable[[], Any], graph: Graph, session: Session) -> None:
    session.current = None
    try:
        outcome = run()
    except Refused as refusal:
        outcome = Reject(f"stopped early: {refusal}")
    except (NewGuardError, GuardOnDataDependentSymNode) as error:
        assert graph.inference is not None
        outcome = Reject(f"stopped early: {graph.inference.symbols.unproven(error)}")
    except PassError:
        raise
    except Exception as error:
        raise session.failure(f"{type(error).__name__}: {error}", session.current) from error
    if isinstance(outcome, Reject):
        session.report.skipped = outcome.reason


class _LocalPass(FusionBasePass):
    def applies_to(self, graph: Graph) -> Any:
        """Asked before each turn. Reject(why) has the report say why the pass does not apply to this graph."""
        return True

    def meet_requirements(self, match: Any) -> Any:
        """True, False, Reject(why), or SKIP for a match that is not worth a line in the report."""
        return True

    def replacement(self, match: Any) -> Any:
        """A value, a tuple of values, a GraphModule over the boundary's inputs, Reject(why) or SKIP."""
        raise NotImplementedError

    @classmethod
    def check_definition(cls) -> None:
        if cls.replacement is _LocalPass.replacement:
            raise ConfigError(f"{cls.__name__} must define replacement(self, match)")

    def sweep(self, graph: Graph, session: Session) -> None:
        _sweep(partial(self._sweep_if_it_applies, graph, session), graph, session)

    def _sweep_if_it_applies(self, graph: Graph, session: Session) -> Reject | None:
        if not (verdict := self.applies_to(graph)):
            return verdict if isinstance(verdict, Reject) else Reject(f"applies_to returned {verdict}")
        self._sweep_matches(graph, session)
        return None

    def _sweep_matches(self, graph: Graph, session: Session) -> None:
        raise NotImplementedError

    def _apply(self, session: Session, subject: Any, folds_constants: bool = False) -> Any:
        # Built-in passes leave a graph without branches.
        inference = None if session.builtin else subject.graph.inference
        verdict, condition = where_true(inference, partial(self.meet_requirements, subject))
        if verdict is SKIP:
            raise Skipped
        if not verdict:
            raise Refused(
                verdict.reason if isinstance(verdict, Reject) else f"meet_requirements returned {verdict}"
            )
        return session.rewrite(
            boundary_of(subject), partial(self.replacement, subject), folds_constants, condition
        )


class PatternFusionPass(_LocalPass):
    """Replaces what its ``@pattern`` methods match. Larger patterns are tried first."""

    config: ClassVar[PatternMatcherConfig] = PatternMatcherConfig()

    def patterns(self) -> Sequence[Any]:
        """Override this to match ``fxfusion.dataflow`` patterns instead."""
        return [getattr(self, name) for name in self._pattern_names()]

    def group_siblings(self, siblings: list[Match]) -> Iterable[Any]:
        """For a pattern with ``Each``: the sets to merge, given one match for each sibling.

        A Reject among them is the reason for the siblings that are left alone, and SKIP leaves them unreported.
        """
        return [siblings]

    @classmethod
    def _pattern_names(cls) -> list[str]:
        names = dict.fromkeys(name for base in reversed(cls.__mro__) for name in vars(base))
        return [name for name in names if getattr(getattr(cls, name, None), "is_pattern", False) is True]

    @classmethod
    def check_definition(cls) -> None:
        if cls.patterns is PatternFusionPass.patterns and not cls._pattern_names():
            raise ConfigError(f"{cls.__name__} must have a method marked @pattern, or override patterns()")
        if not isinstance(cls.config, PatternMatcherConfig):
            raise ConfigError(f"{cls.__name__}.config must be a PatternMatcherConfig")
        super().check_definition()

    @cached_property
    def compiled_patterns(self) -> list[CompiledPattern]:
        owner = type(self).__name__
        given = self.patterns()
        compiled = []
        for item in given if isinstance(given, (list, tuple)) else [given]:
            if hasattr(item, "compile_pattern"):
                compiled.append(item.compile_pattern())
            elif callable(item):
                compiled.append(trace_pattern(item, owner))
            else:
                raise ConfigError(
                    f"{owner}.patterns() must give dataflow patterns or functions, not {item!r}"
                )
        return sorted(compiled, key=lambda each: -each.size)

    def _sweep_matches(self, graph: Graph, session: Session) -> None:
        for compiled in self.compiled_patterns:
            PatternSweep(self, compiled, graph, session).run()


class DecomposePass(_LocalPass):
    """Replaces single calls to the ops that REG_DECOMPOSE_PASS names."""

    op_types: ClassVar[Sequence[Any]] = ()

    def _sweep_matches(self, graph: Graph, session: Session) -> None:
        found = graph.find(*self.op_types)
        with versions.shown(graph) if any(map(is_named_with_effects, found)) else nullcontext():
            for node in found:
                if not node.erased and not session.made([node.node], [node.node]):
                    session.attempt(graph, node.node, partial(self._apply, session, node))
