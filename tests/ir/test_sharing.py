import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, weight

import fxfusion
from fxfusion import REG_FUSION_PASS, FusionBasePass
from fxfusion.ir.sharing import is_read_elsewhere

CASES = {
    "own": (lambda m, x: F.linear(x, m.w), False),
    "own, through a view": (lambda m, x: F.linear(x, m.w.T), False),
    "a piece": (lambda m, x: F.linear(x, (pieces := m.w.chunk(2))[0]) @ pieces[1], False),
    "computed from a shared one": (lambda m, x: F.linear(x, m.w * 2) @ m.w, False),
    "read twice": (lambda m, x: F.linear(x, m.w) @ m.w, True),
    "tied through a view": (lambda m, x: F.linear(x, m.w.T) @ m.w, True),
    "a piece of what is read whole": (lambda m, x: F.linear(x @ m.w, m.w.chunk(2)[1]), True),
}


@pytest.mark.parametrize("folded", [[], ["builtin.FoldConstants"]])
@pytest.mark.parametrize("case", CASES)
def test_is_read_elsewhere(case, folded):
    forward, expected = CASES[case]
    answers = []

    @REG_FUSION_PASS(default=False, stage=fxfusion.CustomPassStage.AFTER_GRAPH_OPTIMIZE)
    class Ask(FusionBasePass):
        def run(self, graph):
            answers.extend(is_read_elsewhere(node["weight"]) for node in graph.find("linear"))

    fxfusion.optimize(Fn(forward, w=weight(4, 4)).eval(), (torch.randn(2, 4),), passes=[*folded, Ask])
    assert answers == [expected]
