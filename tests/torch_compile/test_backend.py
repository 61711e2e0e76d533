import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, randomized, weight
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fxfusion import REG_FUSION_PASS, InputError, PassError, PatternFusionPass, pattern
from fxfusion.support.torch_internals import is_copy_on_write
from fxfusion.torch_compile.snapshots import MAX_UPDATES, _Snapshot

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def compiled(model, dynamic=None, fullgraph=False, **options):
    return torch.compile(model, backend="fxfusion", dynamic=dynamic, fullgraph=fullgraph, options=options)


def fired(reports, name="MatMulAdd"):
    return [report[name].effect_times for report in reports()]


def affine():
    return Fn(lambda m, x: (x @ m.w + m.b).relu(), w=weight(4, 4), b=weight(4))


def conv_net():
    return randomized(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True))).eval()


def test_a_users_pass_fires_and_weights_stay_live(matmul_add, reports):
    model, x = affine(), torch.randn(3, 4)
    fast = compiled(model)
    assert_close(fast(x), model(x))
    model.w.data.mul_(2)
    model.b = weight(4)
    assert_close(fast(x), model(x))
    assert fired(reports) == [1]


def test_options_choose_passes(matmul_add, reports):
    model, x = affine(), torch.randn(3, 4)
    assert_close(compiled(model, passes=["MatMulAdd"], verify=True)(x), model(x))
    compiled(model, switches={"MatMulAdd": "off"})(x)
    first, second = reports()
    assert list(first) == ["MatMulAdd"] and first["MatMulAdd"].effect_times == 1
    assert second["MatMulAdd"].skipped == "switched off"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"frezee": True}}, "no option 'frezee'. Did you mean 'freeze'"),
        ({"options": {"passes": ["Nothing"]}}, "no pass named 'Nothing'"),
        ({"mode": "max-autotune"}, "setting of Inductor"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(Exception, match=message):
        torch.compile(affine(), backend="fxfusion", **settings)(torch.randn(3, 4))


def test_each_side_of_a_graph_break_is_rewritten(matmul_add, reports):
    def forward(m, x):
        y = x @ m.w + m.b
        return y @ m.w + x if y.sum() > 0 else y @ m.w + m.b

    model, x = Fn(forward, w=weight(4, 4), b=weight(4)), torch.randn(3, 4)
    for given in (9 * x, -9 * x):
        assert_close(compiled(model)(given), model(given))
    assert fired(reports) == [1, 1, 1]


@pytest.mark.parametrize("freeze", [False, True])
def test_one_graph_serves_every_size(matmul_add, reports, freeze):
    def forward(m, x, count):
        y = F.leaky_relu(m.norm(x).flatten(0, 1) @ m.w + m.b, m.slope)
        return y.view(x.shape[0], -1) * count, x.shape[1] + count

    model = randomized(Fn(forward, w=weight(4, 4), b=weight(4), norm=nn.LayerNorm(4), slope=0.3))
    fast = compiled(model, dynamic=True, freeze=freeze)
    for shape, count in [((3, 5, 4), 7), ((6, 2, 4), 9), ((8, 8, 4), 3)]:
        x = torch.randn(shape)
        assert_close(fast(x, count), model(x, count))
    assert fired(reports) == [1]
    model.slope = 0.7
    assert_close(fast(x, count), model(x, count))


def test_a_float_that_keeps_changing_stays_an_input(matmul_add, reports):
    model = Fn(lambda m, x, gain: (x * gain) @ m.w + m.b, w=weight(4, 4), b=weight(4))
    fast, x = compiled(model), torch.randn(3, 4)
    for gain in (0.5, 0.25, 3.0, 7.5):
        assert_close(fast(x, gain), model(x, gain))
    assert fired(reports) == [1, 1]


def test_ambient_autocast_decides_the_dtypes(matmul_add, reports):
    def forward(m, x):
        low = x @ m.w
        fused = low @ m.w + low
        with torch.autocast("cpu", enabled=False):
            exact = x @ m.w + m.b
        return fused, x @ m.w + m.b, exact

    model, x = Fn(forward, w=weight(4, 4), b=weight(4)), torch.randn(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = compiled(model, passes=[matmul_add])(x), model(x)
    assert_close(actual[:2], expected[:2], atol=0.1, rtol=0.05)
    assert_close(actual[2], expected[2])
    (report,) = reports()
    assert report["MatMulAdd"].effect_times == 2
    assert "dtype" in report["MatMulAdd"].rejections[0].reason


def test_training_agrees_with_eager(matmul_add, reports):
    def forward(m, x):
        return m.drop(m.norm(x @ m.w + m.b)).square().mean()

    model = Fn(forward, w=weight(4, 4), b=weight(4), norm=nn.BatchNorm1d(4), drop=nn.Dropout(0.3)).train()
    twin, x = copy.deepcopy(randomized(model)), torch.randn(6, 4)
    for run, owner in ((compiled(model), model), (twin, twin)):
        torch.manual_seed(1)
        optimiser = torch.optim.SGD(owner.parameters(), lr=0.1)
        for _ in range(3):
            optimiser.zero_grad()
            run(x).backward()
            optimiser.step()
    assert_close(model.state_dict(), twin.state_dict())
    assert fired(reports) == [1]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.sin()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def write_to_input(x):
    x[0] = 1.5
    return x.mul_(2)


@pytest.mark.parametrize(
    "step",
    [
        Doubled.apply,
        lambda x: checkpoint(torch.tanh, x, use_reentrant=False),
        torch.vmap(lambda row: row.outer(row).sum(0) + 0),
        lambda x: torch.func.grad(lambda y: (y * y).sum())(x),
        lambda x: x * x[x > 0].sum(),
        lambda x: x * torch.tensor([1.0, 2.0, 3.0, 4.0]) + x.max(1).values[:, None],
        write_to_input,
    ],
)
def test_what_dynamo_traces_keeps_its_values_and_gradients(matmul_add, reports, step):
    model = Fn(lambda m, x: step(x * m.b) @ m.w + m.b, w=weight(4, 4), b=weight(4))
    x = torch.randn(3, 4)
    actual, expected = compiled(model, fullgraph=True)(x), model(x)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.sum(), [model.w, model.b]) for y in (actual, expected)))
    assert fired(reports) == [1]


@torch.no_grad()
def test_freezing_takes_a_snapshot_of_each_instance(reports):
    first, second, x = conv_net(), conv_net(), torch.randn(2, 3, 8, 8)
    for model in (first, second, first, second):
        assert_close(compiled(model, freeze=True)(x), model(x), atol=1e-4, rtol=1e-4)
    assert len(reports()) == 2
    assert all("batch_norm" in {s.op for r in report.rewrites for s in r.before} for report in reports())
    first.load_state_dict(second.state_dict())
    assert_close(compiled(first, freeze=True)(x), second(x), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_snapshot_goes_with_its_model():
    x, kept = torch.randn(2, 3, 8, 8), conv_net()
    compiled(kept, freeze=True)(x)

    def snapshots():
        gc.collect()
        return sum(type(item) is _Snapshot for item in gc.get_objects())

    before, model = snapshots(), conv_net()
    compiled(model, freeze=True)(x)
    assert snapshots() == before + 1
    del model
    assert snapshots() == before


@pytest.mark.parametrize("how", ["in the graph", "beyond a break", "by assignment"])
def test_a_buffer_that_forward_updates_is_not_frozen(how):
    def forward(m, x):
        y = x @ m.w + m.total
        if how == "beyond a break":
            torch._dynamo.graph_break()
        if how == "by assignment":
            m.total = m.total + 1
        else:
            m.total.add_(1)
        return y

    model, x = Fn(forward, w=weight(4, 4), total=torch.ones(4)), torch.randn(3, 4)
    twin, fast = copy.deepcopy(model), compiled(model, freeze=True)
    for _ in range(4):
        assert_close(fast(x), twin(x))
    assert_close(model.total, twin.total)


WRITES = {
    "in place": lambda held: held.add_(1),
    "through data": lambda held: held.data[-1].add_(1),
    "through numpy": lambda held: held.detach().numpy().fill(3),
    "to data": lambda held: setattr(held, "data", held + 1),
}


@pytest.mark.parametrize(("rows", "inference"), [(1, False), (1, True), (20_000, True)])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_any_write_to_a_buffer_is_noticed(reports, write, rows, inference):
    with torch.inference_mode(inference):
        parts = {"mean": torch.randn(rows, 4), "gap": torch.tensor(torch.nan), "count": torch.tensor([1])}
        model = Fn(lambda m, x: (x - m.mean[-1] * m.count) @ m.w + m.gap.isnan(), w=weight(4, 4), **parts)
        fast, x = compiled(model, freeze=True), torch.randn(3, 4)
        for _ in range(3):
            assert_close([fast(x), fast(x)], [model(x)] * 2)
            write(model.mean)
    assert len(reports()) == (2 if rows == 1 else 1)


@torch.no_grad()
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_any_write_to_a_parameter_takes_effect_and_builds_are_bounded(reports, write):
    model, x = Fn(lambda m, x: x @ (m.w * 2), w=weight(4, 2048)), torch.randn(3, 4)
    fast = compiled(model, freeze=True, target="portable")
    for _ in range(MAX_UPDATES + 3):
        assert_close([fast(x), fast(x)], [model(x)] * 2)
        assert not is_copy_on_write(model.w)
        write(model.w)
        model.w.data[0, 0] = torch.rand(())
    assert len(reports()) == MAX_UPDATES + 2


def test_the_gradients_of_frozen_weights_are_right_or_an_error():
    model, x = affine(), torch.randn(3, 4)
    fast = compiled(model, freeze=True)
    with pytest.raises(InputError, match="Leave freeze out"):
        (fast(x).sum() + model.b.sum()).backward()
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(run(x).sum(), [x, model.w, model.b]) for run in (fast, model)))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_wrong_pass_raises_at_every_call(freeze):
    @REG_FUSION_PASS()
    class Wrong(PatternFusionPass):
        @pattern
        def relu(self, x):
            return x.relu()

        def replacement(self, match):
            return match["x"].abs()

    fast = compiled(affine(), freeze=freeze)
    for _ in range(2):
        with pytest.raises(PassError, match="Wrong"):
            fast(torch.randn(8, 4))


@torch.no_grad()
def test_old_weights_never_meet_a_new_large_buffer():
    first, second = (
        Fn(lambda m, x: (x + m.table[0]) @ m.w, w=weight(4, 4), table=torch.randn(20_000, 4))
        for _ in range(2)
    )
    fast, x = compiled(first, freeze=True), torch.randn(3, 4)
    fast(x)
    first.load_state_dict(second.state_dict())
    assert_close(fast(x), second(x))


def test_frozen_weights_work_under_a_transform():
    model, x = conv_net(), torch.randn(2, 3, 8, 8)
    saliency = torch.func.grad(lambda image: model(image).square().sum())
    with torch.no_grad():
        assert_close(compiled(saliency, freeze=True)(x), saliency(x), atol=1e-4, rtol=1e-4)


def test_frozen_weights_still_pass_gradients_to_inputs():
    model, x = conv_net(), torch.randn(2, 3, 8, 8, requires_grad=True)
    gradients = [torch.autograd.grad(run(x).sum(), x) for run in (compiled(model, freeze=True), model)]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("freeze", [False, True])
def test_generate_with_a_cache_gives_eagers_tokens(reports, freeze):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=97, initializer_range=0.5)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.randint(97, (1, 5))
    settings = {"max_new_tokens": 6, "do_sample": False, "use_cache": True, "pad_token_id": 0}
    expected = model.generate(prompt, **settings)
    model.forward = compiled(model.forward, freeze=freeze)
    assert model.generate(prompt, **settings).tolist() == expected.tolist()
    assert any(report.rewrites for report in reports())


@torch.no_grad()
def test_the_graphs_of_a_model_share_their_packed_weights():
    model = nn.Sequential(nn.Linear(512, 512), nn.BatchNorm1d(512)).eval()
    fast = compiled(model, dynamic=False, freeze=True, target="native")
    for rows in (4, 9):
        assert_close(fast(x := torch.randn(rows, 512)), model(x))
    modules = [each.run.__self__ for each in gc.get_objects() if type(each) is _Snapshot]
    packed = [each for module in modules for each in module.packed.values() if each.shape == (512, 512)]
    assert len(packed) == 2 and packed[0] is packed[1]
