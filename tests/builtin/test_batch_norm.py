from functools import partial

import pytest
import torch
from helpers import Fn, ops, randomized, weight
from torch import nn
from torch.export import Dim

from fxfusion.testing import assert_fires, assert_refused

fires = partial(assert_fires, "builtin.FoldBatchNorm")
refused = partial(assert_refused, "builtin.FoldBatchNorm")


def normed(layer, norm, forward=lambda m, x: m.norm(m.layer(x))):
    return randomized(Fn(forward, layer=layer, norm=norm))


@pytest.mark.parametrize(
    ("layer", "norm", "rank"),
    [
        (partial(nn.Conv1d, 4, 4, 3, bias=False), nn.BatchNorm1d, 3),
        (partial(nn.Conv2d, 4, 4, 3, groups=2, padding="same"), nn.BatchNorm2d, 4),
        (partial(nn.Conv2d, 4, 4, 3, groups=4, padding=1, padding_mode="reflect"), nn.BatchNorm2d, 4),
        (partial(nn.Conv3d, 4, 4, 3), partial(nn.BatchNorm3d, affine=False, eps=0.1), 5),
        (partial(nn.ConvTranspose1d, 4, 4, 3, groups=4), nn.BatchNorm1d, 3),
        (partial(nn.ConvTranspose2d, 4, 4, 3, stride=2, output_padding=1), nn.BatchNorm2d, 4),
        (partial(nn.ConvTranspose3d, 4, 4, 2, groups=2, bias=False), nn.BatchNorm3d, 5),
        (partial(nn.Linear, 4, 4), nn.BatchNorm1d, 2),
        (lambda: Fn(lambda m, x: x @ m.w, w=weight(4, 4)), nn.BatchNorm1d, 2),
    ],
)
def test_every_layer(layer, norm, rank):
    result = fires(normed(layer(), norm(4)), (torch.randn([4] * rank),), dynamic_shapes=({0: Dim("n")},))
    assert "batch_norm" not in ops(result.module)


def test_float64():
    fires(normed(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)).double(), (torch.randn(4, 4, 4, 4).double(),))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("norm_dtype", [None, torch.float32])
def test_16_bit_weights_take_only_powers_of_two(dtype, norm_dtype):
    model = normed(nn.Conv2d(4, 4, 3).to(dtype), nn.BatchNorm2d(4, eps=1).to(norm_dtype or dtype))
    image = (torch.randn(4, 4, 4, 4, dtype=dtype),)
    refused(model, image, f"rounded to {dtype} again")
    model.norm.running_var.fill_(3)
    model.norm.weight.data.copy_(torch.tensor([1, -2, 4, 0.5]))
    fires(model, image)


@pytest.mark.parametrize(("layer", "shape"), [((nn.Linear, 4, 4), (4, 4, 4)), ((nn.Conv1d, 4, 4, 1), (4, 4))])
def test_wrong_axis(layer, shape):
    refused(normed(layer[0](*layer[1:]), nn.BatchNorm1d(4)), (torch.randn(shape),), "channel axis")


def test_batch_statistics():
    model = normed(nn.Linear(4, 4), nn.BatchNorm1d(4, track_running_stats=False))
    refused(model, (torch.randn(4, 4),), "batch's own statistics")
    model = normed(nn.Linear(4, 4), nn.BatchNorm1d(4)).train()
    refused(model, (torch.randn(4, 4),), "training mode", gradients=True)


def test_unfrozen_weights_keep_their_gradients():
    refused(normed(nn.Linear(4, 4), nn.BatchNorm1d(4)), (torch.randn(4, 4),), "frozen", gradients=True)


def test_outside_user():
    model = normed(nn.Linear(4, 4), nn.BatchNorm1d(4), lambda m, x: m.norm(y := m.layer(x)) + y)
    refused(model, (torch.randn(4, 4),), "outside user")


def test_shared_layer_is_copied_only_if_small():
    def forward(m, x):
        return m.norm(m.layer(x)) + m.layer(x.sin())

    fires(normed(nn.Linear(4, 4), nn.BatchNorm1d(4), forward), (torch.randn(4, 4),))
    refused(normed(nn.Linear(128, 128), nn.BatchNorm1d(128), forward), (torch.randn(4, 128),), "too big")


def test_block_that_runs_twice_keeps_one_set_of_weights():
    model = normed(
        nn.Linear(128, 128), nn.BatchNorm1d(128), lambda m, x: m.norm(m.layer(m.norm(m.layer(x)).sin()))
    )
    module = fires(model, (torch.randn(4, 128),), times=2).module
    assert sorted(tensor.ndim for tensor in module.buffers()) == [1, 2]


def test_block_that_feeds_itself():
    model = normed(nn.Linear(4, 4), nn.BatchNorm1d(4), lambda m, x: m.norm(m.layer(m.norm(m.layer(x)))))
    fires(model, (torch.randn(4, 4),), times=2)


def test_float16_overflow():
    model = normed(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4, eps=2**-16, affine=False))
    model.layer.weight.data *= 4e3
    model.norm.running_var.zero_()
    refused(model.half(), (torch.randn(4, 4).half() * 1e-3,), "overflow")


def test_dead_channel_does_not_keep_the_norm():
    model = normed(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model.layer.weight.data[0] *= 1e-30
    model.norm.weight.data[0] = 1e-12
    fires(model, (torch.randn(4, 4),))


@pytest.mark.parametrize(
    "between",
    [
        lambda y: (2 + y * torch.arange(4.0).view(4, 1) - 1) / -3,
        lambda y: torch.dropout(torch.add(y, 1, alpha=2), 0.5, False).contiguous() * 2,
    ],
)
@pytest.mark.parametrize("bias", [True, False])
def test_scales_and_shifts_between(between, bias):
    layer = nn.Conv1d(4, 4, 1, groups=2, bias=bias)
    model = normed(layer, nn.BatchNorm1d(4), lambda m, x: m.norm(between(m.layer(x))))
    assert ops(fires(model, (torch.randn(4, 4, 4),)).module) == {"conv1d": 1}


def test_a_scale_between_along_another_axis():
    model = normed(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), lambda m, x: m.norm(m.layer(x) * m.layer.bias))
    refused(model, (torch.randn(4, 4, 4),), "channel axis")


@pytest.mark.parametrize(
    "between", [lambda m, x: x + m.layer(m.layer.bias[None]), lambda m, x: 1 - m.layer(x)]
)
def test_a_step_that_is_not_affine_in_the_layer_stays(between):
    model = normed(nn.Linear(4, 4), nn.BatchNorm1d(4), lambda m, x: m.norm(between(m, x)))
    fires(model, (torch.randn(1, 4),), times=0)


def test_only_equal_blocks_share_their_weights():
    def forward(m, x):
        return m.a(m.layer(x)), m.b(m.layer(x.sin())), m.a(m.layer(x.cos())), m.a(m.layer(-x) * 2)

    model = randomized(Fn(forward, layer=nn.Linear(4, 4), a=nn.BatchNorm1d(4), b=nn.BatchNorm1d(4)))
    module = fires(model, (torch.randn(4, 4),), times=4).module
    assert sum(tensor.ndim == 2 for tensor in module.buffers()) == 3
