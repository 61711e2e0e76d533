from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, weight
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import fxfusion
from fxfusion.testing import assert_fires, assert_refused

fires = partial(assert_fires, "builtin.FoldScale")
refused = partial(assert_refused, "builtin.FoldScale")
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def positive(*shape):
    return torch.rand(*shape) + 0.5


def image(dtype=torch.float32):
    return (torch.randn(4, 4, 4, 4, dtype=dtype),)


def convs(forward, **parts):
    layers = {name: nn.Conv2d(4, 4, 3, padding=1) for name in "ab"}
    return Fn(forward, **layers | {"s": positive(4, 1, 1), "c": torch.randn(4, 1, 1)} | parts)


def assert_gone(result):
    assert not {"mul", "div"} & set(ops(result.module))


@pytest.mark.parametrize("dtype", DTYPES)
def test_doubles_the_weights_and_keeps_the_add(dtype):
    model = convs(lambda m, x: F.relu(m.a(x) + m.c) * 2, a=nn.Conv2d(4, 4, 3, bias=False)).to(dtype)
    module = fires(model, image(dtype)).module
    assert ops(module) == {"conv2d": 1, "add": 1, "relu": 1}
    held = {tensor.shape: tensor for tensor in module.buffers()}
    assert torch.equal(held[model.a.weight.shape], model.a.weight * 2)
    assert torch.equal(held[model.c.shape], model.c * 2)


LAYERS = {
    "conv1d": (lambda: nn.Conv1d(4, 4, 3), 1),
    "conv2d same": (lambda: nn.Conv2d(4, 4, 3, padding="same"), 2),
    "conv2d reflect": (lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), 2),
    "conv3d": (lambda: nn.Conv3d(4, 4, 3, bias=False), 3),
    "grouped": (lambda: nn.Conv2d(4, 8, 3, groups=2), 2),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, groups=4), 2),
    "transposed": (lambda: nn.ConvTranspose2d(4, 4, 3, stride=2, output_padding=1), 2),
    "grouped transposed": (lambda: nn.ConvTranspose1d(4, 6, 3, groups=2), 1),
    "linear": (lambda: nn.Linear(4, 4), 0),
    "matmul": (lambda: Fn(lambda m, x: x @ m.w, w=weight(4, 4)), 0),
    "addmm": (
        lambda: Fn(
            lambda m, x: torch.addmm(m.b, x.view(-1, 4), m.w).view(x.shape), w=weight(4, 4), b=weight(4)
        ),
        0,
    ),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_per_channel_scales_enter_both_sides_of_every_layer(kind):
    make, rank = LAYERS[kind]
    layer, x = make(), torch.randn([4] * (max(rank, 1) + 2))
    before, after = torch.randn(4, *[1] * rank), positive(layer(x).shape[-1 - rank], *[1] * rank)
    model = Fn(lambda m, x: m.layer(m.before * x) / m.after, layer=layer, before=before, after=after)
    assert_gone(fires(model, (x,), times=2, dynamic_shapes=({0: Dim("n")},)))


PATHS = {
    "leaky relu": lambda m, x: F.leaky_relu(m.a(x), 0.2) * m.s,
    "in place": lambda m, x: m.a(x).add_(m.c).relu_().mul_(m.s),
    "max pool": lambda m, x: F.max_pool2d(m.a(x), 3, 2, 1) * m.s,
    "adaptive max pool": lambda m, x: F.adaptive_max_pool2d(m.a(x), 2) * m.s,
    "negative through average pool": lambda m, x: F.avg_pool2d(m.a(x), 3, 1, 1) * m.c,
    "global pool": lambda m, x: F.adaptive_avg_pool2d(m.a(x), 1).flatten(1) * m.s.flatten(),
    "mean": lambda m, x: m.a(x).mean((2, 3)) * m.s.flatten(),
    "mean over the batch": lambda m, x: m.a(x).mean(0) * m.s,
    "permute": lambda m, x: m.a(x).permute(0, 2, 3, 1) * m.s.flatten(),
    "transpose": lambda m, x: m.a(x).transpose(1, 3) * m.s.flatten(),
    "movedim": lambda m, x: m.a(x).movedim(1, -1) * m.s.flatten(),
    "mT": lambda m, x: m.a(x).flatten(2).mT * m.s.flatten(),
    "residual": lambda m, x: F.relu(F.relu(m.a(x)) + m.b(x)) * m.s,
    "residual of its own": lambda m, x: (m.b(y := F.relu(m.a(x))) + y) * m.s,
    "alpha": lambda m, x: torch.sub(torch.add(m.a(x), m.c, alpha=3), m.b(x), alpha=2) * m.s,
    "numbers": lambda m, x: (1 - F.relu(m.a(x) + 0.5)) * m.s,
    "zeros in the scale": lambda m, x: F.relu(m.a(x)) * (m.s * torch.arange(4).view(4, 1, 1)),
    "forward": lambda m, x: m.a(F.max_pool2d(F.relu(x * m.s + m.c), 2)),
    "forward to two layers": lambda m, x: (m.a(y := x / m.s), m.b(F.relu(y))),
    "forward through a residual": lambda m, x: m.a(x * m.s + x.sin() * m.s),
    "forward when backward is blocked": lambda m, x: m.b(F.relu(m.a(x)) * -2),
}


@pytest.mark.parametrize("path", PATHS)
def test_travels(path):
    result = fires(convs(PATHS[path]), image(), passes=["builtin.FoldScale", "builtin.FoldConstants"])
    assert_gone(result)


def test_forward_through_flatten_into_a_linear():
    model = convs(lambda m, x: m.a((x * m.s).flatten(1)), a=nn.Linear(64, 4))
    assert_gone(fires(model, image(), dynamic_shapes=({0: Dim("n")},)))


def test_a_bias_that_is_another_layer_is_an_arm():
    model = Fn(lambda m, x: torch.addmm(x @ m.u, x, m.w) * m.s, u=weight(4, 4), w=weight(4, 4), s=weight(4))
    assert_gone(fires(model, (torch.randn(4, 4),)))


def test_aten_graph():
    model = convs(lambda m, x: F.max_pool2d(F.relu(m.a(x)), 2) * m.s)
    assert_gone(fires(make_fx(model)(*image()), image(), freeze=True))


NEAR_MISSES = {
    "negative through relu": (lambda m, x: F.relu(m.a(x)) * -2, "negative scale"),
    "negative through leaky relu": (lambda m, x: F.leaky_relu(m.a(x)) * -2, "negative scale"),
    "negative through max pool": (lambda m, x: m.a(F.max_pool2d(x * -m.s, 2)), "negative scale"),
    "relu6": (lambda m, x: F.relu6(m.a(x)) * 8, "neither pass nor enter"),
    "padding with ones": (lambda m, x: m.a(F.pad(x * 2, (1, 1), value=1)), "neither pass nor enter"),
    "per column": (lambda m, x: m.a(x) * m.s.flatten(), "channel axis"),
    "per sample": (lambda m, x: m.a(x * m.s[..., None]), "channel axis"),
    "pooled axis": (lambda m, x: F.avg_pool3d(m.a(x), 3, 1, 1) * m.s, "does not keep the axis"),
    "per pixel": (lambda m, x: m.a(x) * (m.s + m.s.flatten()), "neither a scalar nor per-channel"),
    "widening": (lambda m, x: m.a(x) * m.s.double(), "shape or dtype"),
    "broadcasting": (lambda m, x: m.a(x) * m.s[..., None, None], "shape or dtype"),
    "broadcast arm": (lambda m, x: (m.a(x) + m.b(x).mean(1, True)) * m.s, "broadcast along"),
    "identity arm": (lambda m, x: (m.a(x) + x) * 2, "neither pass nor enter `x`"),
    "unequal arms": (lambda m, x: m.a(x * 2 + x.sin() * 3), "different scale"),
    "returned": (lambda m, x: ((y := m.a(x)) * 2, y), "outside user"),
    "used twice": (lambda m, x: m.b((y := m.a(x)) * -1 + y), "neither pass nor enter"),
    "zero past a bias": (lambda m, x: m.a(x * 0 + m.c), "bias would overflow"),
    "division by zero": (lambda m, x: m.a(x) / 0, "overflow"),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_refuses(case):
    forward, reason = NEAR_MISSES[case]
    refused(convs(forward), image(), reason)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: torch.div(m.a(x), 0.1, rounding_mode="floor"),
        lambda m, x: m.s / m.a(x),
        lambda m, x: m.a(x) * x,
    ],
)
def test_other_products_and_quotients_are_no_scales(forward):
    fires(convs(forward), image(), times=0)


def test_input_written_in_between():
    def forward(m, x):
        y = x * 2
        x.add_(1)
        return m.a(y)

    refused(convs(forward), image(), "mutation")


@pytest.mark.parametrize(
    ("weights", "inputs", "scale", "reason"),
    [(100, 1e-3, 2**10, "overflow"), (1e-2, 1e3, 2**-17, "underflow")],
)
def test_float16_range(weights, inputs, scale, reason):
    w = nn.Parameter((positive(4, 4) * weights).half())
    model = Fn(lambda m, x: F.linear(x, m.w) * scale, w=w)
    refused(model, ((torch.randn(4, 4) * inputs).half(),), f"weights would {reason}")


def test_float16_values_on_the_way():
    model = convs(lambda m, x: m.a(x * 1e-3 + x.flip(0) * 1e-3)).half()
    refused(model, (positive(4, 4, 4, 4).half() * 4e4,), "could overflow")


def test_unfrozen_weights_keep_their_gradients():
    refused(convs(lambda m, x: F.relu(m.a(x)) * 2), image(), "not a frozen constant", gradients=True)


def test_small_shared_layer_keeps_its_other_use():
    assert_gone(fires(convs(lambda m, x: (m.a(x) * m.s, m.a(x.sin()))), image()))


@pytest.mark.parametrize("head", [lambda h, w: F.linear(h * 0.25, w), lambda h, w: h @ w.T * 0.25])
def test_tied_embedding_is_not_copied(head):
    model = Fn(lambda m, ids: head(F.embedding(ids, m.w).tanh(), m.w), w=weight(1024, 16))
    inputs = (torch.randint(1024, (2, 3)),)
    refused(model, inputs, "shared, and too big")
    module = fxfusion.optimize(model, inputs, target="portable")
    stored = {
        t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in module.state_dict().values()
    }
    assert 0 < sum(stored.values()) <= 1.15 * model.w.nbytes


def test_big_weight_with_one_reader_is_folded():
    assert_gone(fires(Fn(lambda m, x: x @ m.w.T * 3, w=weight(1024, 16)), (torch.randn(2, 16),)))
