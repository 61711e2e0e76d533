import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, randomized, weight
from torch import fx, nn
from torch.export import Dim

from fxfusion import REG_DECOMPOSE_PASS, DecomposePass, PassError, PassRunner, ops
from fxfusion.capturing import exporting
from fxfusion.diagnostics.noise import Noise
from fxfusion.diagnostics.other_inputs import FreshValues
from fxfusion.driver import runner
from fxfusion.runtime.packing import Packing
from fxfusion.shapes import layouts
from fxfusion.support.comparison import difference
from fxfusion.support.torch_internals import pytree
from fxfusion.targets import auto

BATCH = ({0: Dim("batch")},)
DIFFERS = "the finished module differs from the model: "


def verified(model, *inputs, kwargs=None, dims=None, **settings):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Could not (verify|compare)")
        return PassRunner(verify=True, **settings).run(model, inputs or None, kwargs, dims)


def summary(result):
    return next(note for note in result.report.notes if note.startswith("Compared the finished module"))


def swap(op, make, **registration):
    @REG_DECOMPOSE_PASS([op], name="Swap", default=False, **registration)
    class Swap(DecomposePass):
        def replacement(self, node):
            return make(node.args[0])

    return Swap


@pytest.fixture
def miscapture(monkeypatch):
    """Makes export see another forward than the model's."""

    def plant(forward):
        trace = exporting.trace_module
        monkeypatch.setattr(
            exporting, "trace_module", lambda model, *rest: trace(Fn(forward, **model._buffers), *rest)
        )

    return plant


@pytest.fixture
def tamper(monkeypatch):
    """Puts a function of the inputs and the result behind the finished module."""

    def plant(change):
        def build(*args, build=runner.build_module):
            module = build(*args)
            module.register_forward_hook(lambda _, inputs, result: change(inputs, result))
            return module

        monkeypatch.setattr(runner, "build_module", build)

    return plant


def convs():
    return nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3)).eval(), torch.randn(2, 8, 9, 9)


KEPT = torch.rand(3, 4)
# Each: the model, what is captured in its place, and what the error says.
MISCAPTURED = {
    "another op": (lambda s, x: (x, x.sin()), lambda s, x: (x, x.cos()), r"example inputs.*output\[1\]: the largest"),
    "baked value": (lambda s, x: x + x[0], lambda s, x: x + KEPT[0], "fresh values"),
    "right for positives": (lambda s, x: x.abs(), lambda s, x: x * 1, "fresh values"),
    "baked size": (lambda s, x: x / len(x), lambda s, x: x / 3, r"inputs with batch = 1 \(x: \[1, 4\]\)"),
    "larger size": (lambda s, x: x[:4].sum(0), lambda s, x: x.sum(0), "inputs with batch = 6"),
    "dropped squeeze": (lambda s, x: x.squeeze(0).softmax(0), lambda s, x: x.softmax(0), "batch = 1.*the shape is"),
    "dropped write": (lambda s, x: x.add_(1) * 2, lambda s, x: (x + 1) * 2, r"input\[0\] after the call"),
    "dropped update": (lambda s, x: x * s.count.add_(1), lambda s, x: x * (s.count + 1), "output of a second call"),
    "dropped draw": (lambda s, x: F.dropout(x), lambda s, x: x * 1, "example inputs"),
    "other rate": (lambda s, x: x * torch.rand_like(x), lambda s, x: x * torch.rand_like(x) * 2, "example inputs"),
    "dropped output": (lambda s, x: (x.sin(), x.cos()), lambda s, x: (x.sin(),), r"the results are output\[0\], not"),
    "new alias": (lambda s, x: x.clone(), lambda s, x: x[:], "now share memory"),
    "other integers": (lambda s, x: x.argmax(1), lambda s, x: x.argmin(1), "elements differ"),
}  # fmt: skip


@pytest.mark.parametrize("case", MISCAPTURED)
def test_a_fault_of_capture_is_caught(case, miscapture):
    forward, captured, message = MISCAPTURED[case]
    miscapture(captured)
    with pytest.raises(PassError, match=f"{DIFFERS}.*{message}.*torch.compile"):
        verified(Fn(forward, count=torch.ones(4)), KEPT.clone(), dims=BATCH)


@pytest.mark.parametrize("verify", [None, True])
def test_what_the_model_does_only_outside_a_trace_is_found(verify):
    model = Fn(lambda s, x: x + (1 if torch.compiler.is_exporting() else 2))
    with pytest.raises(PassError, match="the graph does not hold all that the model does"):
        PassRunner(passes=[], verify=verify).run(model, torch.zeros(3))


def test_a_layout_that_is_not_restored_is_caught(monkeypatch):
    model, x = convs()
    assert verified(model, x, target="native").report["builtin.ChannelsLast"].effect_times
    monkeypatch.setattr(layouts, "restore", lambda node, *_: node)
    with pytest.raises(PassError, match=f"{DIFFERS}.*output has the strides.*bisect"):
        verified(model, x, target="native")


def as_program(model, x):
    return torch.export.export(model, (x,))


@pytest.mark.parametrize(
    "form", [lambda model, x: model, lambda model, x: fx.symbolic_trace(model), as_program]
)
def test_a_fault_of_packing_is_caught_in_every_kind_of_model(form, monkeypatch):
    model, x = convs()
    assert "fresh values" in summary(verified(form(model, x), x, target="native"))
    monkeypatch.setattr(Packing, "run", lambda own: own.function(own.weight.flip(0), *own.options))
    with pytest.raises(PassError, match=f"{DIFFERS}on the example inputs"):
        verified(form(model, x), x, target="native")


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_backend_s_graphs_are_compared(dynamic, monkeypatch):
    model, x = convs()
    settings = {
        "backend": "fxfusion",
        "dynamic": dynamic,
        "options": {"verify": True, "freeze": True, "target": "native"},
    }
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "Could not (verify|compare)")
        torch.testing.assert_close(torch.compile(model, **settings)(x), model(x))
        torch.compiler.reset()
        monkeypatch.setattr(Packing, "run", lambda own: own.function(own.weight.flip(0), *own.options))
        with pytest.raises(Exception, match=DIFFERS):
            torch.compile(model, **settings)(x)


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.filterwarnings("error:Could not")
def test_the_backend_trains_under_autocast_as_it_would_unverified():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(5, 4)
    with torch.autocast("cpu"):
        torch.compile(model, backend="fxfusion", options={"verify": True})(x).sum().backward()
    assert model[1].num_batches_tracked == 1 and model[0].weight.grad is not None


@pytest.mark.parametrize("target", ["portable", "native", "onnxruntime", "auto"])
def test_every_target_is_compared(target, miscapture, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr(auto, "_why_unavailable", lambda name, _: "slow" if name == "inductor" else None)
    for name in ("SECONDS_FOR_EACH_TARGET", "SECONDS_FOR_EACH_CLOSE_TARGET"):
        monkeypatch.setattr(auto, name, 0.01)
    model, x = Fn(lambda s, x: x.sin()), torch.randn(3, 4)
    assert "batch = 1, batch = 2, batch = 4, batch = 6" in summary(
        verified(model, x, dims=BATCH, target=target)
    )
    miscapture(lambda s, x: x.cos())
    with pytest.raises(PassError, match=DIFFERS):
        verified(model, x, target=target)


def test_a_buffer_that_is_reused_between_calls_is_caught(tamper):
    memory = torch.empty(3).numpy()
    tamper(lambda inputs, result: torch.from_numpy(memory).copy_(result))
    with pytest.raises(PassError, match="a later call overwrites what it returned"):
        verified(Fn(lambda s, x: x.sin()), torch.randn(3))


def test_a_module_that_raises_at_another_size_is_caught(tamper):
    tamper(lambda inputs, result: result.view(3, 4))
    with pytest.raises(PassError, match=r"batch = 1.*the module raises RuntimeError"):
        verified(Fn(lambda s, x: x.sin()), torch.randn(3, 4), dims=BATCH)


def test_sizes_that_either_side_refuses_are_left_out():
    training = nn.BatchNorm1d(4)  # it needs two rows
    assert "batch = 1," not in summary(verified(fx.symbolic_trace(nn.Sequential(training)), KEPT, dims=BATCH))
    narrow = verified(nn.ReLU(), KEPT, dims=({0: Dim("batch", min=3, max=4)},))
    assert summary(narrow).endswith("and with batch = 4.")


def test_a_model_that_fails_on_its_examples_is_reported():
    model = fx.symbolic_trace(nn.Sequential(nn.Embedding(3, 2)))
    with pytest.warns(UserWarning, match="Could not compare.*the model raises IndexError"):
        report = PassRunner(verify=True).run(model, torch.tensor([7])).report
    assert report.notes[-1].startswith("Could not compare")


def test_keywords_literals_and_nests_are_passed_as_they_were():
    def forward(self, pair, scale=1, *, shift=None, **more):
        return {"sum": pair[0] * scale + pair[1] + shift + more["last"]}

    kwargs = {"shift": torch.randn(3), "last": torch.randn(3)}
    assert summary(verified(Fn(forward), [torch.randn(3), torch.randn(3)], 2, kwargs=kwargs))
    model = Fn(lambda s, x, shift: x - shift)
    assert summary(verified(torch.export.export(model, (torch.randn(3),), {"shift": torch.randn(3)})))


def test_the_tolerances_of_lossy_rewrites_add_up(tamper):
    rule = swap("abs", lambda x: x.abs() * 1.015, tolerance=0.02)
    model, x = Fn(lambda s, x: (-x.abs()).abs()), torch.randn(9)
    assert "allow an error of 0.04" in summary(verified(model, x, passes=[rule]))
    tamper(lambda inputs, result: result * 1.015)
    for each in (model, Fn(lambda s, x: x.sin())):  # where it has not fired, it allows nothing
        with pytest.raises(PassError, match=DIFFERS):
            verified(each, x, passes=[rule])


def test_rounding_is_told_from_a_fault(tamper):
    rule = swap("tanh", lambda x: x.sinh() / x.cosh())
    model, x = Fn(lambda s, x: (x / 100).tanh() - x / 100), torch.randn(50)
    assert "magnifies rounding" in summary(verified(model, x, passes=[rule]))
    assert verified(Fn(lambda s, x: (x.tanh() * 1e5).long()), torch.randn(5000), passes=[rule])
    tamper(lambda inputs, result: result * 1.5)
    with pytest.raises(PassError, match=DIFFERS):
        verified(model, x, passes=[rule])


def test_another_path_under_noise_is_not_taken_for_rounding(monkeypatch):
    monkeypatch.setattr(
        ops.NOT_AT_BUILD_TIME, "_names", {}
    )  # with members, the model always runs under a mode
    model = Fn(lambda s, x: x.sin() if torch.overrides.has_torch_function_unary(x) else x.cos())
    with pytest.raises(PassError, match=DIFFERS):
        verified(model, torch.randn(3))


def test_a_result_whose_container_has_no_keys():
    class Pair:
        def __init__(self, first, second):
            self.parts = [first, second]

    pytree.register_pytree_node(Pair, lambda pair: (pair.parts, None), lambda parts, _: Pair(*parts))
    model, x = Fn(lambda s, x: Pair(x.sin(), x.cos())), torch.randn(3)
    assert "Compared the finished module" in summary(verified(model, x))
    assert difference(Pair(x, x), Pair(x, -x)).startswith("output leaf 1: ")


def test_results_that_are_drawn_in_another_way_are_left_out_alone(tamper):
    rule = swap("dropout", lambda x: x * (torch.rand_like(x) > 0.5) * 2)
    run = PassRunner(verify=True, passes=[rule]).run
    model = Fn(lambda s, x: (F.dropout(x), x.sin()))
    with pytest.warns(UserWarning, match="another way"):
        assert "Could not compare output[0]" in run(model, torch.randn(40)).report.notes[-1]
    tamper(lambda inputs, result: (result[0], -result[1]))
    with pytest.warns(UserWarning, match="another way"), pytest.raises(PassError, match=r"output\[1\]"):
        run(model, torch.randn(40))


@pytest.mark.parametrize("freeze", [False, True])
def test_nothing_is_left_changed(freeze):
    def forward(self, x):
        self.total = self.total + x.mul_(2).sum(0)
        return F.dropout(self.norm(x)) + self.total

    model, x = randomized(Fn(forward, norm=nn.BatchNorm1d(4), total=torch.ones(4))).train(), torch.randn(3, 4)
    unverified = PassRunner(freeze=freeze).run(model, x, None, BATCH).module
    held, given = dict(model.named_buffers()), x.clone()
    before = [{name: t.clone() for name, t in each.state_dict().items()} for each in (model, unverified)]
    generators = torch.get_rng_state(), random.getstate()
    module = verified(model, x, dims=BATCH, freeze=freeze).module
    torch.testing.assert_close([dict(each.state_dict()) for each in (model, module)], before, rtol=0, atol=0)
    assert all(tensor is held[name] for name, tensor in model.named_buffers())
    assert torch.equal(x, given) and all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]


def test_what_a_hook_stores_is_taken_back():
    layer, seen = nn.Linear(4, 4), []
    layer.register_forward_hook(
        lambda module, args, result: seen.append(result) or setattr(module, "last", 1)
    )
    model = fx.symbolic_trace(nn.Sequential(layer))
    PassRunner(passes=[]).run(model, KEPT)
    count, names = len(seen), set(vars(layer))
    verified(model, KEPT, passes=[])
    assert len(seen) == 2 * count and set(vars(layer)) == names


@pytest.mark.parametrize("kind", ["Bert", "Llama"])
def test_a_transformer_raises_no_alarm(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = getattr(transformers, f"{kind}Config")(num_hidden_layers=1, use_cache=False, **sizes)
    inputs = {
        "input_ids": torch.randint(50, (2, 5)),
        "attention_mask": torch.tensor([[1] * 5, [1, 1, 1, 0, 0]]),
    }
    dims = {name: {0: Dim("batch"), 1: Dim("tokens", max=64)} for name in inputs}
    note = summary(verified(transformers.AutoModel.from_config(config).eval(), kwargs=inputs, dims=dims))
    assert (
        "fresh values" in note and "batch = 1," in note and "tokens = 1," in note and "rounding" not in note
    )


def test_fresh_values_keep_their_kind():
    fresh = FreshValues()
    ids, offsets = torch.randint(5, 90, (2, 30)), torch.tensor([0, 2, 2, 7])
    assert not torch.equal(shuffled := fresh.near(ids), ids) and torch.equal(
        shuffled.sort()[0], ids.sort()[0]
    )
    assert fresh.near(offsets) is offsets and fresh.wide(ids) is ids
    for mask in (torch.ones(2, 9), torch.ones(2, 9, dtype=torch.long), torch.ones(2, 9, dtype=torch.bool)):
        assert fresh.near(mask).unique().tolist() == [0, 1] and fresh.near(mask)[:, 0].all()
        assert fresh.wide(mask) is mask
    added = torch.full((9, 9), -torch.inf).triu(1)
    assert fresh.near(added).unique().tolist() == [-torch.inf, 0] and fresh.wide(added) is added
    shares = torch.rand(3, 5).t()
    near = fresh.near(shares)
    assert near.stride() == shares.stride() and near.min() >= 0 and near.max() <= 1 and (near != shares).all()
    assert fresh.wide(shares).min() < 0


CALLS = []


@torch.library.custom_op("final_check::send", mutates_args=())
def send(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(x)
    return x.clone()


send.register_fake(lambda x: torch.empty_like(x))


def send_unseen(x):
    return send(x)


def send_in_an_unseen_branch(x):
    return torch.cond(x.sum() > 0, lambda y: torch.ops.final_check.send(y), lambda y: y.cos(), (x,))


fx.wrap("send_unseen")
fx.wrap("send_in_an_unseen_branch")


@pytest.fixture
def not_at_build_time(monkeypatch):
    monkeypatch.setattr(ops.NOT_AT_BUILD_TIME, "_names", dict(ops.NOT_AT_BUILD_TIME._names))
    ops.declare(send, ops.NOT_AT_BUILD_TIME)
    CALLS.clear()


def sends_in_a_branch(self, x):
    return torch.cond(x.sum() > 0, lambda y: send(y), lambda y: y.cos(), (x,)).relu()


SENDERS = {
    "upstream": lambda: (Fn(lambda s, x: send(x).relu()), swap("relu", lambda x: x.clamp(min=0))),
    "beside a write": lambda: (
        Fn(lambda s, x: send(x.add_(1)).relu()),
        swap("relu", lambda x: x.clamp(min=0)),
    ),
    "in a branch": lambda: (Fn(sends_in_a_branch), swap("relu", lambda x: x.clamp(min=0))),
    "replaced": lambda: (Fn(lambda s, x: send(x)), swap(send, lambda x: x * 1)),
    "put in": lambda: (Fn(lambda s, x: x.relu()), swap("relu", lambda x: send(x.clamp(min=0)))),
    "opaque": lambda: (
        fx.symbolic_trace(lambda x: send_unseen(x.relu())),
        swap("relu", lambda x: x.clamp(min=0)),
    ),
    "in an opaque branch": lambda: (
        fx.symbolic_trace(lambda x: send_in_an_unseen_branch(x.relu())),
        swap("relu", lambda x: x.clamp(min=0)),
    ),
}


@pytest.mark.usefixtures("not_at_build_time")
@pytest.mark.parametrize("case", SENDERS)
def test_an_op_that_must_not_run_at_build_time_does_not(case):
    model, rule = SENDERS[case]()
    with pytest.warns(UserWarning, match="final_check::send must not run at build time"):
        report = PassRunner(verify=True, passes=[rule]).run(model, torch.rand(3)).report
    assert report["Swap"].effect_times and not CALLS
    assert report.notes[-1].startswith(
        "Could not compare the finished module with the model: final_check::send"
    )


def branches(self, x):
    return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x.relu(),))


@pytest.mark.usefixtures("not_at_build_time")
def test_a_model_with_branches_is_compared_although_some_op_must_not_run():
    result = verified(Fn(branches), torch.rand(3), passes=[swap("relu", lambda x: x.clamp(min=0))])
    assert result.report.notes[-1].startswith("Compared the finished module")


def test_noise_moves_the_result_of_a_branch():
    x = torch.rand(30)
    with Noise(0, 1e-3):
        moved = branches(None, x)
    assert 0 < (moved - x.sin()).abs().max() < 1e-2


@pytest.mark.usefixtures("not_at_build_time")
def test_tuning_does_not_run_it_either():
    rule = swap("relu", lambda x: send(x.clamp(min=0)))
    rule.optional = True
    report = (
        PassRunner(tune=True, passes=[rule], verify=False)
        .run(Fn(lambda s, x: x.relu() * s.w, w=weight(3)), KEPT[:, 0])
        .report
    )
    assert report["Swap"].effect_times and not CALLS
    assert report.notes == [
        "Tuning kept rewrites by Swap without timing them: final_check::send must not run at build time."
    ]


@pytest.mark.usefixtures("not_at_build_time")
@pytest.mark.parametrize("target", ["onnxruntime", "auto"])
def test_no_target_makes_verify_run_it(target):
    pytest.importorskip("onnxruntime")
    with pytest.warns(UserWarning, match="must not run at build time"):
        module = PassRunner(verify=True, target=target).run(Fn(lambda s, x: send(x.sin()).cos()), KEPT).module
    assert not CALLS
    torch.testing.assert_close(module(KEPT), KEPT.sin().cos())


@fx.wrap
def jitter(x):
    return x + random.random()


def test_an_opaque_call_draws_the_same_python_numbers_on_both_sides():
    model = fx.symbolic_trace(Fn(lambda self, x: jitter(x).relu()))
    assert "was allowed" not in summary(verified(model.eval(), torch.ones(3)))
