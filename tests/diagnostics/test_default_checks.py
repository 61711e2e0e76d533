"""What verify=None catches, what it passes over, and that it leaves no trace."""

import contextlib
import copy
import io
import math
import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, randomized, weight
from making import make_pass
from torch import fx, nn
from torch.testing import assert_close

import fxfusion
from fxfusion import ConfigError, PassError, PassRunner, TensorDesc, keep, ops

pytestmark = pytest.mark.filterwarnings("error:Could not")


def rule(matching, replacing, **registration):
    return make_pass(lambda self, x: matching(x), lambda self, m: replacing(m["x"]), **registration)


def swapped(**registration):
    return make_pass(lambda self, a, b: a.exp() - b, lambda self, m: m["b"] - m["a"].exp(), **registration)


def difference_model():
    return Fn(lambda m, x: x.exp() - m.w, w=weight(3, 4))


def notes(model, *inputs, **settings):
    return str(PassRunner(**settings).run(model, inputs).report)


ROUTES = {
    "optimize": lambda model, x, **settings: fxfusion.optimize(model, x, **settings)(x),
    "accelerate": lambda model, x, **settings: fxfusion.accelerate(model, progress=False, **settings)(x),
    "backend": lambda model, x, **settings: torch.compile(model, backend="fxfusion", options=settings)(x),
}


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@torch.no_grad()
def test_a_wrong_pass_is_an_error_unless_it_is_declared_or_checks_are_off(route):
    model, x, wrong = difference_model(), torch.randn(3, 4), swapped()
    with pytest.raises(Exception, match=rf"pass {wrong.__name__} at node sub .*tolerance=math\.inf"):
        route(model, x, passes=[wrong])
    assert_close(route(model, x, passes=[wrong], verify=False), -model(x))
    assert_close(route(model, x, passes=[swapped(tolerance=math.inf)]), -model(x))


def test_one_declared_pass_excuses_no_other():
    free, wrong = rule(torch.tanh, torch.sin, tolerance=math.inf), swapped()
    with pytest.raises(PassError, match=wrong.__name__):
        fxfusion.optimize(Fn(lambda m, x: x.tanh().exp() - x), torch.randn(5), passes=[free, wrong])


def test_a_lossy_pass_is_held_to_its_tolerance_on_the_real_values_only():
    x, model = torch.rand(50) / 10, Fn(lambda m, x: x.sin() * 1e3 - x * 999)
    assert "Checked 1 of the 1" in notes(model, x, passes=[rule(torch.sin, torch.clone, tolerance=0.01)])
    with pytest.raises(PassError, match="on the example values"):
        notes(model, x, passes=[rule(torch.sin, torch.clone, tolerance=0.001)])


def test_the_number_of_sites_is_bounded():
    def forward(m, x):
        for _ in range(50):
            x = (x + 1).square().sin()
        return x

    found = notes(Fn(forward), torch.rand(4), passes=[rule(torch.square, lambda x: x * x)])
    assert "Checked 1 of the 50 rewrites by your passes." in found


@pytest.mark.parametrize(
    "last",
    [lambda x: x[None].softmax(-1), lambda x: x.double().softmax(-1), lambda x: x.softmax(0)],
    ids=["rank", "dtype", "literal"],
)
def test_each_kind_of_operand_gets_a_site_also_where_the_outputs_hide_it(last):
    def replacing(self, m):
        x = m["x"]
        return x.exp() / x.exp().sum(1 if x.dtype == torch.float32 else 0, keepdim=True)

    wrong = make_pass(lambda self, x: fxfusion.call("softmax", x), replacing)
    model = Fn(lambda m, x: (x.softmax(-1).softmax(-1), last(x) * 0))
    with pytest.raises(PassError, match="at node softmax_2"):
        fxfusion.optimize(model, torch.randn(4, 4), passes=[wrong])


@pytest.mark.parametrize("route", [ROUTES["optimize"], ROUTES["accelerate"]])
@torch.no_grad()
def test_a_site_that_was_not_sampled_is_named_once_the_finished_module_differs(route):
    moved = make_pass(lambda self, x, gain: (x * gain).relu(), lambda self, m: m["x"].relu() * m["gain"])
    model = Fn(lambda m, x: (x * m.a).relu() + (x * m.b).relu(), a=torch.rand(4), b=-torch.rand(4))
    with pytest.raises(PassError, match=rf"pass {moved.__name__} at node relu_1 .*on the example values"):
        route(model, torch.randn(3, 4), passes=[moved])


def test_a_pass_may_rely_on_what_is_upstream():
    model = Fn(lambda m, x: x.exp().abs() + 1)
    assert "Checked 1 of the 1" in notes(model, torch.randn(6), passes=[rule(torch.abs, torch.clone)])


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_a_rounding_that_falls_the_other_way_is_no_alarm(dtype):
    x, model = torch.randn(300_000) * 1e3, Fn(lambda m, x: (x / 0.3).round().to(dtype))
    right = rule(lambda x: (x / 0.3).round().to(dtype), lambda x: (x * (1 / 0.3)).round().to(dtype))
    assert not fxfusion.optimize(model, x, passes=[right])(x).equal(model(x))


def test_memory_that_was_never_written_is_not_compared():
    def forward(m, x):
        out = torch.empty(64, 4)
        out[:3] = x
        return out

    assert "Compared the finished module" in notes(Fn(forward), torch.randn(3, 4))


def test_an_engine_that_computes_something_else_is_an_error():
    @fxfusion.REG_TARGET("sloppy")
    class Sloppy(fxfusion.Target):
        def supports(self, node):
            return True

        def compile(self, region, inputs):
            return lambda *given: [1.01 * result for result in region(*given)]

    with pytest.raises(PassError, match=r"pass engine\.sloppy .* 0\.01 of the largest"):
        fxfusion.optimize(difference_model(), torch.randn(3, 4), target="sloppy")


def trained(forward):
    return Fn(forward, layer=nn.Linear(4, 4), norm=randomized(nn.BatchNorm1d(4))).train()


def test_in_training_a_wrong_gradient_is_an_error():
    cut = rule(F.silu, lambda x: x * x.sigmoid().detach())
    model, x = trained(lambda m, x: F.silu(m.layer(x))), torch.randn(8, 4)
    with pytest.raises(PassError, match=rf"{cut.__name__} at node silu .*gradient"):
        fxfusion.optimize(model, x, passes=[cut])
    assert "Checked 1 of the 1" in notes(model.eval(), x, passes=[cut])


def test_a_gradient_that_never_flows_may_differ():
    cut = rule(F.silu, lambda x: x * x.sigmoid().detach())
    model = trained(lambda m, x: (y := m.layer(x)) + (F.silu(y) - y).detach())
    assert "Compared the gradients" in notes(model, torch.randn(8, 4), passes=[cut])


LOG = []


@pytest.mark.parametrize("freeze", [False, True])
def test_the_checks_leave_no_trace(freeze):
    def forward(m, x):
        m.steps.add_(1), m.large.add_(1), x.mul_(2)
        return F.dropout(m.norm(m.layer(x)).square(), 0.5)

    model = trained(forward)
    model.register_buffer("steps", torch.zeros(())), model.register_buffer("large", torch.zeros(100_000))
    model.layer.register_forward_hook(lambda *_: LOG.append(1))
    model.layer.weight.register_hook(lambda _: LOG.append(2))
    x, right = torch.randn(8, 4), rule(torch.square, lambda x: x * x)
    held = [x, *model.state_dict(keep_vars=True).values()]
    before, versions, state = copy.deepcopy(held), [each._version for each in held], torch.get_rng_state()
    result = PassRunner(passes=[right], freeze=freeze).run(model, x)
    assert "Compared the finished module" in result.report.checks[-1]
    assert_close(held, before, rtol=0, atol=0)
    assert [each._version for each in held] == versions and torch.get_rng_state().equal(state)
    assert not LOG and all(each.grad is None for each in held)
    assert not result.module.steps and not result.module.large.any()


def test_a_kept_module_does_not_see_the_checks():
    class Observer(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0
            self.register_buffer("peak", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            self.peak.copy_(x.max())
            return x

    observer = Observer()
    observing = rule(torch.exp, lambda x: keep(observer)(x.exp()))
    found = notes(Fn(lambda m, x: x.exp() + 1), torch.randn(4), passes=[observing])
    assert "Checked 1 of the 1" in found and "Compared the finished module" in found
    assert observer.calls == 0 and not observer.peak


@pytest.mark.parametrize("route", [ROUTES["optimize"], ROUTES["accelerate"]])
@torch.no_grad()
def test_a_build_repeats_no_draw_of_another_thread(route):
    draws, done = [], threading.Event()

    def draw():
        while not done.wait(0.0002):
            draws.append(torch.rand((), dtype=torch.float64).item())

    (thread := threading.Thread(target=draw)).start()
    try:
        route(Fn(lambda m, x: m.a(x) + torch.rand_like(x), a=nn.Linear(4, 4)), torch.randn(3, 4))
    finally:
        done.set()
        thread.join()
    assert len(set(draws)) == len(draws) > 1


SENT = []


@torch.library.custom_op("default_checks::send", mutates_args=())
def send(x: torch.Tensor) -> None:
    SENT.append(x)


send.register_fake(lambda x: None)
fx.node.has_side_effect(torch.ops.default_checks.send.default)


def test_an_effect_is_not_run_and_the_rewrites_around_it_are_still_checked():
    def forward(m, x):
        send(x)
        return x.square().exp() - x

    right, x = rule(torch.square, lambda x: x * x), torch.randn(4)
    found = notes(Fn(forward), x, passes=[right])
    assert "Checked 1 of the 1" in found and "model: default_checks::send must not run at build time" in found
    with pytest.raises(PassError, match="on random values"):
        notes(Fn(forward), x, passes=[swapped()])
    assert not SENT


@torch.library.custom_op("default_checks::wrapped", mutates_args=())
def wrapped(x: torch.Tensor) -> torch.Tensor:
    send(x)
    return x.clone()


wrapped.register_fake(torch.empty_like)


def test_an_effect_inside_a_custom_op_is_not_run_either():
    assert "default_checks::send must not run" in notes(Fn(lambda m, x: wrapped(x) + 1), torch.randn(4))
    assert not SENT


def test_a_declared_op_is_not_run(monkeypatch):
    monkeypatch.setattr(ops.NOT_AT_BUILD_TIME, "_names", {"sin": None})
    assert "sin must not run at build time" in notes(Fn(lambda m, x: x.sin()), torch.randn(4))


@pytest.mark.parametrize(
    ("example", "reason"),
    [
        (TensorDesc((3, 4), torch.float32), "is a TensorDesc"),
        (torch.empty(3, 4, device="meta"), "meta tensor"),
    ],
)
def test_without_values_the_report_says_what_was_passed_over(example, reason):
    model = fx.symbolic_trace(Fn(lambda m, x: x.square()))
    found = notes(model, example, passes=[rule(torch.square, lambda x: x * x)])
    assert "Checked 0 of the 1" in found and found.count(reason) == 2


def test_explain_and_bisect_do_not_check():
    model, x, wrong = difference_model(), torch.randn(3, 4), swapped()
    assert len(fxfusion.explain(wrong, model, x).rewrites) == 1
    assert (
        fxfusion.bisect(model, x, lambda module: assert_close(module(x), model(x))).pass_name
        == wrong.__name__
    )


def test_verify_takes_no_other_value():
    with pytest.raises(ConfigError, match="verify must be"):
        PassRunner(verify="false")


def test_the_result_has_the_report_and_is_saved_without_it():
    fast = fxfusion.optimize(difference_model(), torch.randn(3, 4))
    other = fxfusion.optimize(Fn(lambda m, x: x.sin()), torch.randn(3))
    assert (fast.report.nodes_before, other.report.nodes_before) == (2, 1)
    torch.save(fast, file := io.BytesIO())
    assert b"test_default_checks" not in file.getvalue()
    assert not hasattr(torch.load(io.BytesIO(file.getvalue()), weights_only=False), "report")


@pytest.mark.parametrize("verify", [None, True])
def test_what_a_model_stores_is_not_stored_by_the_checks(verify):
    def forward(m, x):
        m.last = m.layer(x)
        return m.last + 1

    model = Fn(forward, layer=nn.Linear(4, 4), last=None)
    fast = fxfusion.optimize(model, torch.randn(2, 4), freeze=False, verify=verify)
    assert "Compared the finished module" in str(fast.report)
    assert model.last is None and getattr(fast, "last", None) is None


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_model_that_reads_the_mode_of_autograd_is_checked_in_one_that_it_was_built_for(mode):
    model, x = Fn(lambda m, x: x.sin() if torch.is_grad_enabled() else x.cos()), torch.randn(4)
    with mode():
        assert "Compared the finished module" in notes(model, x)


@pytest.mark.parametrize("verify", [None, True])
def test_a_result_that_is_more_accurate_than_eager_is_no_alarm(verify):
    x, ones = torch.full((3, 32768), 5e-8), torch.ones(32768, 3)
    x[:, 0] = 1
    model = Fn(lambda m, x: x @ m.ones, ones=ones)
    wide = make_pass(lambda self, a, b: a @ b, lambda self, m: (m["a"].double() @ m["b"].double()).float())
    fast = fxfusion.optimize(model, x, passes=[wide], verify=verify)
    assert_close(fast(x), (x.double() @ ones.double()).float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("gain", "keeps_bias"), [(1, True), (1.04, True), (1, False)])
def test_in_16_bits_rounding_passes_and_a_small_mistake_does_not(dtype, gain, keeps_bias):
    rewritten = make_pass(
        lambda self, x, w, b: F.linear(x, w, b),
        lambda self, m: m["x"] @ m["w"].T * gain + m["b"] * keeps_bias,
    )
    model, x = nn.Linear(256, 64).eval().to(dtype), torch.randn(32, 256).to(dtype)
    is_right = gain == 1 and keeps_bias
    with contextlib.nullcontext() if is_right else pytest.raises(PassError, match="verify failed"):
        assert "Checked 1 of the 1" in notes(model, x, passes=[rewritten])


UPDATES = {
    "batch_norm": lambda m, x: F.batch_norm(x, m.mean, m.var, training=True),
    "instance_norm": lambda m, x: F.instance_norm(x, m.mean, m.var),
    "update_stats": lambda m, x: torch.batch_norm_update_stats(x, m.mean, m.var, 0.1)[0],
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("channels", [4, 20000])
@pytest.mark.parametrize("update", UPDATES)
def test_statistics_that_are_parameters_or_large_are_left_alone(update, channels, mode):
    held = {"mean": torch.zeros(channels), "var": torch.ones(channels)}
    if channels == 4:
        held = {name: nn.Parameter(tensor, False) for name, tensor in held.items()}
    model, x = Fn(UPDATES[update], **held), torch.arange(6.0).view(2, 1, 3).repeat(1, channels, 1)
    with mode():
        assert "Compared the finished module" in notes(model, x)
    assert not model.mean.any() and (model.var == 1).all()
