import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import fxfusion


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain, self.offset = nn.Linear(3, 3), nn.Parameter(torch.randn(3)), torch.randn(3)

    def forward(self, x):
        return self.layer(x)

    def decode(self, z, *, scale=1.0):
        return self(z * self.gain + self.offset) * scale


def test_a_bound_method_is_optimised_with_its_signature():
    model, z = Coder().eval(), torch.randn(5, 3)
    dims = {"z": {0: Dim("batch")}, "scale": None}
    fast = fxfusion.optimize(model.decode, z[:2], {"scale": 2.0}, dims, verify=True)
    expected = model.decode(z, scale=2.0)
    model.offset.zero_(), model.gain.data.zero_()
    assert_close(fast(z=z, scale=2.0), expected)


def test_a_method_of_a_model_in_training_shares_the_parameters_under_their_names():
    model, z = Coder(), torch.randn(2, 3)
    fast = fxfusion.optimize(model.decode, z)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert_close(
        *(torch.autograd.grad(each(z).sum(), [*model.parameters()]) for each in (fast, model.decode))
    )
