import pytest
import torch
from helpers import Fn

import fxfusion
from fxfusion.ir import effects

STEPS = {
    "on the input": lambda x, y: (x.add_(1), y),
    "through views": lambda x, y: (x.add_(1).transpose(0, 1), y),
    "read in between": lambda x, y: (x.mul_(0.5), y + x * 1),
    "on a buffer of its own": lambda x, y: (x, y.copy_(x)),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_long_run_of_writes_costs_linear_work(step, monkeypatch):
    def work(count):
        def forward(m, x):
            y = x * 2
            for _ in range(count):
                x, y = step(x, y)
            return x * y

        model, x = Fn(forward), torch.randn(2, 2)
        asked.clear()
        fast = fxfusion.optimize(torch.fx.symbolic_trace(model), x)
        torch.testing.assert_close(fast(x.clone()), model(x.clone()))
        return len(asked)

    asked, aliased_operands = [], effects.aliased_operands
    monkeypatch.setattr(effects, "aliased_operands", lambda node: asked.append(1) or aliased_operands(node))
    assert work(200) <= 15 * work(20)
