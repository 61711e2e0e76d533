from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops
from torch import nn
from torch.export import Dim

from fxfusion.testing import assert_fires, assert_refused

fires = partial(assert_fires, "builtin.FoldPadding")
refused = partial(assert_refused, "builtin.FoldPadding")


def padded(conv, *args, **kwargs):
    model = Fn(lambda m, x: m.conv(F.pad(x, *args, **kwargs)), conv=conv)
    return model, (torch.randn([4] * conv.weight.ndim, dtype=conv.weight.dtype),)


@pytest.mark.parametrize(
    ("conv", "widths"),
    [
        (partial(nn.Conv1d, padding=1, dtype=torch.float64), (2, 2)),
        (partial(nn.Conv2d, padding=(1, 0), stride=2, groups=2), (2, 2, 1, 1)),
        (partial(nn.Conv2d, padding="same", dilation=(2, 1), dtype=torch.bfloat16), (1, 1)),
        (partial(nn.Conv2d, padding="valid", dtype=torch.float16), (1, 1, 4, 4, 0, 0)),
        (nn.Conv3d, (1, 1, 0, 0, 2, 2)),
    ],
)
def test_joins_the_conv(conv, widths):
    assert sum(ops(fires(*padded(conv(4, 4, 3), widths)).module).values()) == 1


def test_dynamic_and_unfrozen():
    sizes = ({0: Dim("n"), 2: Dim("h", min=3)},)
    fires(*padded(nn.Conv2d(4, 4, 3), (1, 1, 2, 2)), dynamic_shapes=sizes, gradients=True)


def test_two_pads_and_two_convs():
    def forward(m, x):
        y = F.pad(F.pad(x, (1, 1)), (0, 0, 2, 2))
        return m.a(y), m.b(y)

    model = Fn(forward, a=nn.Conv2d(4, 4, 3), b=nn.Conv2d(4, 4, 1))
    assert ops(fires(model, (torch.randn(4, 4, 4, 4),), times=4).module) == {"conv2d": 2}


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (((0, 1, 0, 1),), "two sides"),
        (((1, 1, 1, 1), "replicate"), "not zeros"),
        (((1, 1), "constant", 1.0), "not zeros"),
        (((-1, -1),), "crops"),
        (((0, 0, 0, 0, 0, 0, 1, 1),), "not spatial"),
    ],
)
def test_refuses(arguments, reason):
    refused(*padded(nn.Conv2d(4, 4, 1), *arguments), reason)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_uneven_same_padding():
    refused(*padded(nn.Conv2d(4, 4, 2, padding="same"), (1, 1)), "same")


def test_input_written_in_between():
    def forward(m, x):
        y = F.pad(x, (1, 1))
        x.add_(1)
        return m.conv(y), y

    refused(Fn(forward, conv=nn.Conv1d(4, 4, 3)), (torch.randn(4, 4, 4),), "mutation")


def test_transposed_conv_stays():
    fires(*padded(nn.ConvTranspose2d(4, 4, 3), (1, 1, 1, 1)), times=0)
