import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import fxfusion


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
        nn.LSTM(3, 4, proj_size=2),
        nn.GRU(3, 4, batch_first=True),
        nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
    ],
    ids=repr,
)
@torch.no_grad()
def test_a_recurrent_layer_takes_any_length(layer):
    fast = fxfusion.optimize(layer.eval(), torch.randn(2, 5, 3), None, ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
    assert "fxfusion" not in str(fast.graph)
    for shape in [(3, 9, 3), (1, 1, 3)]:
        found, expected = fast(x := torch.randn(shape)), layer(x)
        assert_close(found, expected)
        assert found[0].stride() == expected[0].stride()
