"""``inductor_pass``: runs passes on the graphs that Inductor hands to its pre-grad and post-grad hooks."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass

from fxfusion.capturing import regions
from fxfusion.capturing.compiled import inference_of
from fxfusion.driver.runner import PassRunner
from fxfusion.pipeline.report import Report
from fxfusion.rewriting.session import Ledger
from fxfusion.torch_compile.fingerprint import fingerprint
from fxfusion.torch_compile.inserting import PostGradInserter, PreGradInserter
from fxfusion.torch_compile.isolation import isolated
from fxfusion.torch_compile.recorded_stretch import RecordedStretch
from fxfusion.torch_compile.write_back import write_back

logger = logging.getLogger("fxfusion")


class InductorPass(CustomGraphPass):
    """Rewrites a stretch of the graph, and copies only the changes back."""

    def __init__(self, runner: PassRunner) -> None:
        self.runner = runner
        self.reports: list[Report] = []

    def __call__(self, graph: fx.Graph) -> None:
        pre_grad = any("example_value" in node.meta for node in graph.find_nodes(op="placeholder"))
        ambient = regions.ambient_autocast() if pre_grad else {}
        calls = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        with isolated():
            inference = inference_of(graph)
            # No rewrite may cross a switch of autocast or of gradients, so each stretch is rewritten apart.
            for nodes, autocast in regions.stretches(calls, ambient):
                if not nodes:
                    continue
                stretch = RecordedStretch(nodes, inference, autocast, functional=not pre_grad)
                inserter = (PreGradInserter if pre_grad else PostGradInserter)(stretch)
                report = self.runner.rewrite(stretch.captured, Ledger(inspectors=[inserter.check]))
                write_back(stretch, inserter, report.rewrites)
                self.reports.append(report)
                logger.info("Inductor %s-grad graph:\n%s", "pre" if pre_grad else "post", report)

    def uuid(self) -> str | None:
        active = [info for info, skipped in self.runner.schedule(frozen=False) if skipped is None]
        return fingerprint(active, self.runner.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> InductorPass:
        return (
            self  # Inductor copies its settings, and the reports must reach the object that the caller holds
        )


def inductor_pass(
    passes: Sequence[Any] | None = None,
    *,
    switches: Any = None,
    options: Mapping[str, Any] | None = None,
) -> InductorPass:
    """A pass for Inductor's ``pre_grad_custom_pass``, ``post_grad_custom_pre_pass`` or ``..._post_pass``.

    The arguments are those of PassRunner. ``.reports`` gains a report for each graph that the pass has seen.
    """
    return InductorPass(PassRunner(passes=passes, switches=switches, options=options, target="portable"))
