"""What autograd keeps for the backward pass must not be overwritten."""

import torch
from helpers import Fn


def test_a_fused_op_keeps_no_operand_that_is_written_later(pipeline):
    def forward(self, x):
        gate = (x / 6 + 0.5).clamp(0, 1)
        x.relu_()
        return gate

    settings = {"reason": "its backward may need", "gradients": True}
    pipeline.refuses("builtin.Hardsigmoid", Fn(forward), torch.randn(3, 4), **settings)
    pipeline.fires("builtin.Hardsigmoid", Fn(forward), torch.randn(3, 4), freeze=True)


def test_a_fused_op_keeps_no_result_that_is_written_later(pipeline):
    def forward(self, q, k, v):
        result = (q @ k.transpose(-1, -2)).softmax(-1) @ v
        result[..., :1].neg_()
        return result

    inputs = torch.randn(3, 1, 2, 4, 4).unbind()
    pipeline.refuses(
        "builtin.Attention", Fn(forward), *inputs, reason="its backward may need", gradients=True
    )


def test_an_earlier_write_is_no_obstacle(pipeline):
    model = Fn(lambda self, x: (x.mul_(2) / 6 + 0.5).clamp(0, 1))
    pipeline.fires("builtin.Hardsigmoid", model, torch.randn(3, 4), gradients=True)
