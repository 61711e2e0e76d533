"""The clock is replaced, so that the tests say what the tuner does with a measurement."""

import pytest
import torch
from helpers import ops
from torch import nn

import fxfusion
from fxfusion.driver import tuning
from fxfusion.support.comparison import difference
from fxfusion.support.timing import Timing

MODEL = nn.Sequential(*(nn.Linear(32, 32) if index % 2 else nn.Softplus() for index in range(6))).eval()


def tuned(monkeypatch, *new_times):
    """Each choice finds that the old nodes take 1 s, and the new ones the next of these times."""
    remaining = list(new_times)

    def measure(candidates, seconds):
        shapes = [[result.shape for result in call()] for call in candidates.values()]
        assert shapes[0] == shapes[1]
        return {"old": Timing(1.0, 0, 1), "new": Timing(remaining.pop(0), 0, 1)}

    monkeypatch.setattr(tuning, "time_interleaved", measure)
    x = torch.randn(4, 32)
    result = fxfusion.PassRunner(tune=True, target="native").run(MODEL, x)
    assert difference(MODEL(x), result.module(x)) is None
    assert not remaining  # three layers of one shape are timed once
    return result


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")
@pytest.mark.parametrize(
    ("times", "winner"),
    [
        ((2, 2), "linear"),
        ((0.5, 2), "mkl::_mkl_linear"),
        ((0.5, 0.5), "mkldnn::_linear_pointwise"),
        ((2, 0.5), "mkldnn::_linear_pointwise"),
    ],
)
def test_the_fastest_of_the_three_linears_is_kept(monkeypatch, times, winner):
    result = tuned(monkeypatch, *times)
    assert ops(result.module) == {"softplus": 3, winner: 3}
    assert (2 in times) == ("2.00 times" in str(result.report))


def test_with_a_real_clock_the_answer_is_the_same():
    model, x = (
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)).eval(),
        torch.randn(2, 3, 8, 8),
    )
    assert difference(model(x), fxfusion.optimize(model, x, tune=True)(x)) is None


def test_tuning_needs_examples():
    with pytest.raises(fxfusion.ConfigError, match="example inputs"):
        fxfusion.optimize(torch.fx.symbolic_trace(MODEL), tune=True)
