import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, randomized, weight
from torch import nn
from torch.export import Dim

import fxfusion
from fxfusion import CaptureError, InputError

LAYERS = [
    nn.Conv2d(4, 4, 3, padding="same", padding_mode="reflect"), nn.ConvTranspose2d(4, 2, 2, 2), nn.BatchNorm2d(4),
    nn.InstanceNorm2d(4, affine=True), nn.GroupNorm(2, 4), nn.LayerNorm(6), nn.RMSNorm(6), nn.Linear(6, 3), nn.PReLU(),
    nn.ReLU6(), nn.SiLU(), nn.GELU("tanh"), nn.LeakyReLU(0.2), nn.Softmax(1), nn.MaxPool2d(2), nn.AvgPool2d(3, 1, 1),
    nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Unflatten(1, (2, 2)), nn.ZeroPad2d(1), nn.Dropout(), nn.PixelShuffle(2),
    nn.Upsample(scale_factor=2), nn.Upsample(size=(3, 5), mode="bilinear"),
]  # fmt: skip
CALLS = [
    lambda x: x[:, 0, None, ..., 1:3], lambda x: x[..., None, 2], lambda x: 1 / x - (2 - x) ** 2,
    lambda x: 2**x // 3 % 2,
    lambda x: (x > 0) & ~(x > 1), lambda x: x.mT.contiguous().view(-1), lambda x: x.where(x > 0, 0.5),
    lambda x: x.to("cpu", torch.half).type_as(x), lambda x: torch.cat(x.split([1, 3], 1)[::-1], axis=1),
    lambda x: torch.einsum("abcd,abed->abce", x, x), lambda x: F.normalize(x), lambda x: x.masked_fill(x < 0, -1.0),
    lambda x: x.new_zeros(x.size(0), 1, 1, 1).expand_as(x) + x, lambda x: x[:, x.new_ones(2).long()],
]  # fmt: skip


@pytest.mark.parametrize("part", LAYERS + CALLS, ids=lambda part: type(part).__name__)
def test_the_normaliser_agrees_with_export(part):
    model, x = randomized(Fn(lambda self, x: self.part(x), part=part)), torch.randn(2, 4, 6, 6)
    traced = torch.fx.symbolic_trace(model)
    exported, typed, untyped = (
        fxfusion.optimize(*given, passes=[]) for given in [(model, x), (traced, x), (traced,)]
    )
    assert ops(typed) == ops(exported)
    for module in (exported, typed, untyped):
        torch.testing.assert_close(module(x), model(x))


def test_keyword_inputs_nested_inputs_and_literals():
    def forward(self, pair, scale=2, *, mask=None, unused=None, **more):
        return {"sum": (pair[0] + pair[1]["b"]) * scale * mask + more["extra"], "none": None, "n": 3}

    model, (a, b, mask) = Fn(forward), torch.randn(3, 4)
    keywords = {"mask": mask, "extra": a, "scale": 3}
    module = fxfusion.optimize(model, ((a, {"b": a}),), keywords)
    torch.testing.assert_close(
        module((a, {"b": b}), 3, extra=b, mask=mask), model((a, {"b": b}), 3, extra=b, mask=mask)
    )
    for change, message in [
        ({"scale": 4}, "scale is 4"),
        ({"unused": a}, "unused was not among"),
        ({"mask": None}, "mask must be a tensor"),
    ]:
        with pytest.raises(InputError, match=message):
            module(pair=(a, {"b": b}), **keywords | change)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (torch.ones(3, 4), "dynamic_shapes"),
        (torch.ones(2, 4).double(), "float64"),
        (torch.ones(2, 4, device="meta"), "meta"),
    ],
)
def test_an_input_that_it_was_not_built_for(other, message):
    with pytest.raises(InputError, match=message):
        fxfusion.optimize(nn.Linear(4, 4).eval(), torch.ones(2, 4))(other)


def test_an_input_with_other_strides():
    model = Fn(lambda self, x: x.contiguous().view(-1) * 2)
    x = torch.randn(4, 4)
    torch.testing.assert_close(fxfusion.optimize(model, x)(x.T), model(x.T))


def test_a_branch_on_a_size_of_one_is_not_taken_wrongly():
    model, dims = Fn(lambda self, x: x * 2 if x.shape[0] == 1 else x * 3), ({0: Dim("n")},)
    module = fxfusion.optimize(model, torch.zeros(3, 2), dynamic_shapes=dims)
    torch.testing.assert_close(module(torch.ones(5, 2)), model(torch.ones(5, 2)))
    with pytest.raises(InputError, match="n >= 2"):
        module(torch.ones(1, 2))
    with pytest.raises(CaptureError, match="both 1 and dynamic"):
        fxfusion.optimize(model, torch.zeros(1, 2), dynamic_shapes=dims)


@pytest.mark.parametrize("prepare", [lambda model: model, torch.fx.symbolic_trace])
def test_related_dynamic_sizes_are_checked(prepare):
    model, n = Fn(lambda self, a, b: a.repeat(2) + b.view(b.shape[0])), Dim("n", max=100)
    module = fxfusion.optimize(
        prepare(model), (torch.ones(3), torch.ones(6)), dynamic_shapes={"a": {0: n}, "b": {0: 2 * n}}
    )
    a, b = torch.randn(5), torch.randn(10)
    torch.testing.assert_close(module(a, b), model(a, b))
    with pytest.raises(InputError, match=r"b.shape\[0\] == 2\*n"):
        module(a, torch.ones(1))


@pytest.mark.parametrize("prepare", [lambda model: model, torch.fx.symbolic_trace])
def test_a_size_that_depends_on_data(prepare):
    def forward(self, x):
        kept = x[x > 0]
        return (kept + 0).view(kept.shape[0], 1) @ self.w + self.b, x[x < 0].sum()

    model = Fn(forward, w=weight(1, 3), b=weight(3))
    module = fxfusion.optimize(prepare(model), torch.randn(8))
    x = torch.randn(8)
    torch.testing.assert_close(module(x), model(x))


def test_the_model_and_the_examples_are_left_as_they_are():
    def forward(self, x):
        self.calls.append(1)
        self.total.add_(1)
        return self.norm(x.mul_(2)) + self.total

    model, x = Fn(forward, norm=nn.BatchNorm1d(3), calls=[]).train(), torch.ones(2, 3)
    model.total = torch.zeros(3)
    fxfusion.optimize(model, x)
    assert (model.calls, model.total.sum(), model.norm.num_batches_tracked, x.sum()) == ([], 0, 0, 6)


def test_frozen_weights_are_a_snapshot_and_live_ones_are_shared():
    model, x = nn.Sequential(nn.Linear(3, 3)).eval(), torch.randn(2, 3)
    frozen, live, before = fxfusion.optimize(model, x), fxfusion.optimize(model, x, freeze=False), model(x)
    model[0].weight.data.mul_(2)
    torch.testing.assert_close(frozen(x), before)
    torch.testing.assert_close(live(x), model(x))
    assert list(live.state_dict()) == list(model.state_dict())


@torch.fx.wrap
def double_in_numpy(x):
    x.numpy()[...] *= 2
    return x + 1


def test_a_call_outside_the_vocabulary_stays_as_it_is():
    def forward(self, x):
        copy = x + 0
        return double_in_numpy(copy) + copy + x

    model, x = torch.fx.symbolic_trace(Fn(forward)), torch.randn(3)
    torch.testing.assert_close(fxfusion.optimize(model, x)(x), model(x))


@pytest.mark.parametrize(
    ("model", "inputs", "error", "message"),
    [
        (lambda x: x, torch.ones(2), CaptureError, "must be an nn.Module"),
        (Fn(lambda self, x: x if x.sum() > 0 else -x), torch.ones(2), CaptureError, "torch.cond"),
        (nn.Linear(3, 3), None, InputError, "needs example inputs"),
        (nn.Linear(3, 3), (), InputError, "missing a required argument"),
        (nn.Linear(3, 3), {"input": torch.ones(3)}, InputError, "example_kwargs"),
        (nn.Linear(3, 3), torch.ones(2), InputError, "fails on the example inputs"),
        (
            torch.fx.symbolic_trace(nn.Linear(3, 3)),
            torch.ones(2),
            fxfusion.InferShapeError,
            r"linear\(float32\[2\]",
        ),
    ],
)
def test_bad_input_gets_one_clear_error(model, inputs, error, message):
    with pytest.raises(error, match=message):
        fxfusion.optimize(model, inputs)


def test_a_decoder_with_its_cache_is_told_what_to_do():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2Model(
        transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9)
    ).eval()
    with pytest.raises(CaptureError, match="use_cache=False"):
        fxfusion.optimize(model, torch.ones(1, 3, dtype=torch.long))


def test_a_write_that_only_autograd_would_refuse():
    model, x = (
        Fn(lambda self, x: self.layer(x).split(2, -1)[1].relu_(), layer=nn.Linear(3, 4)),
        torch.randn(2, 3),
    )
    with torch.no_grad():
        torch.testing.assert_close(fxfusion.optimize(model, x)(x), model(x))
