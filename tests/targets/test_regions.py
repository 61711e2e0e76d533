"""Which calls go to an engine, what it gets, and what becomes of the module that it returns."""

import copy
import cProfile
import io
import pstats
import random
import re
from contextlib import nullcontext

import pytest
import torch
from helpers import Fn, ops, weight
from torch import nn
from torch.export import Dim

import fxfusion
from fxfusion import REG_TARGET, InputError, PassError, PassRunner, Reject, Target, TensorDesc
from fxfusion.support.comparison import difference

CALLS = []


@torch.library.custom_op("region_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("region_tests::on_device", mutates_args=())
def on_device(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(x)
    return x + 1


twice.register_fake(torch.empty_like)
on_device.register_fake(torch.empty_like)
fxfusion.ops.declare(twice, fxfusion.ops.ANY_LAYOUT)
fxfusion.ops.declare(on_device, fxfusion.ops.NOT_AT_BUILD_TIME)


def lower(model, inputs, dims=None, compile=lambda region: region, refuses=("tanh",), **members):
    """Gives the result, and each region with its inputs. No pass runs but those of ``members``."""
    seen = []

    class Acme(Target):
        def supports(self, node):
            return node.op not in refuses or Reject("no kernel")

        def compile(self, region, inputs):
            seen.append((region, inputs))
            return compile(region)

    REG_TARGET("acme")(type("Acme", (Acme,), members))
    switches = {"ALL": "off"} | dict.fromkeys(members.get("passes", ()), "on")
    return PassRunner(target="acme", switches=switches).run(model, inputs, None, dims), seen


def reasons(result):
    return [rejection.reason for rejection in result.report["engine.acme"].rejections]


def test_branches_that_the_model_interleaves_share_regions():
    def forward(m, x):
        a = x.sin().tanh().cos()
        b = x.exp().tanh().abs()
        return a + b + x.tanh()

    model, x = Fn(forward), torch.randn(3)
    result, seen = lower(model, x)
    assert [ops(region) for region, _ in seen] == [{"sin": 1, "exp": 1}, {"cos": 1, "abs": 1, "add": 2}]
    assert result.report["engine.acme"].effect_times == 2 and reasons(result) == ["no kernel"] * 3
    assert difference(model(x), result.module(x)) is None


def random_program(seed, effects):
    """A forward, and the most times that a path in it enters the engine."""
    rng = random.Random(seed)
    kinds = ["add", "add", "sin", "tanh", "tanh"] + ["view", "write", "write", "draw"] * effects
    steps = [(rng.choice(kinds), rng.randrange(count), rng.randrange(count)) for count in range(1, 20)]
    entries = [(0, False)]
    for kind, a, b in steps:
        operands = [entries[a], entries[b]] if kind == "add" else [entries[a]]
        inside = kind != "tanh"
        entries.append((max(count + (inside and not was) for count, was in operands), inside))

    def forward(m, x):
        values = [x]
        for kind, a, b in steps:
            p, q = values[a], values[b]
            actions = {
                "add": p.add,
                "write": lambda q, p=p: p.add_(q.cos()),
                "draw": lambda q: q + torch.rand(3, 3),
            }
            unary = {"sin": p.sin, "tanh": p.tanh, "view": p.t}
            values.append(actions[kind](q) if kind in actions else unary[kind]())
        return values[-6:] if effects else values[1:]

    return Fn(forward), max(count for count, _ in entries)


@pytest.mark.parametrize("seed", range(8))
def test_there_are_as_few_regions_as_the_longest_path_allows(seed):
    (model, fewest), x = random_program(seed, effects=False), torch.randn(3, 3)
    result, seen = lower(model, x)
    assert len(seen) == fewest
    assert set(ops(result.module)) <= {"call_module", "getitem", "tanh"}
    assert difference(model(x), result.module(x)) is None


@pytest.mark.parametrize("seed", range(20))
def test_writes_views_and_draws_keep_their_meaning(seed):
    (model, _), x = random_program(seed, effects=True), torch.randn(3, 3)
    example = x.clone()
    result, _ = lower(model, example)
    assert torch.equal(example, x) and not [reason for reason in reasons(result) if "would c" in reason]

    def observe(module):
        torch.manual_seed(1)
        given = x.clone()
        outputs = [given, *module(given)]
        for index, output in enumerate(outputs):
            output.add_(index)  # which shows the aliases
        return outputs

    assert difference(observe(model), observe(result.module)) is None


def test_the_cost_grows_with_the_number_of_regions():
    def calls(regions):
        def forward(m, x):
            for _ in range(regions):
                x = x.sin().t().cos().tanh()  # each region changes the strides of all that follows
            return x

        model, profile = torch.fx.symbolic_trace(Fn(forward)), cProfile.Profile()
        result, _ = profile.runcall(lower, model, torch.randn(3, 3))
        assert result.report["engine.acme"].effect_times == regions
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(80) < 4.4 * calls(20)


def test_reads_of_a_mutated_buffer_go_to_the_engine_on_either_side_of_the_write():
    def forward(m, x):
        before = x * m.count
        m.count.add_(1)
        return before + x * m.count

    model, x = Fn(forward, count=torch.ones(3)), torch.randn(3)
    result, seen = lower(model, x)
    assert len(seen) == 2 and reasons(result) == ["it has a side effect"]
    for _ in range(2):
        assert difference(model(x), result.module(x)) is None


def test_a_region_reads_its_sizes_from_its_inputs():
    def forward(m, x):
        total = x.sum().tanh()
        return total * torch.arange(x.shape[0] * 2) + m.w.sum()

    model = Fn(forward, w=weight(3))
    result, (_, (region, inputs)) = lower(
        model, torch.randn(3, 4), {"x": {0: Dim("n")}}, refuses=("tanh", "arange")
    )
    assert inputs == [TensorDesc(()), TensorDesc(("2*n",), torch.int64)]
    assert isinstance(region, torch.fx.GraphModule) and type(region(torch.ones(()), torch.arange(4))) is tuple
    model = Fn(lambda m, x: x.sum().tanh().expand(x.shape[0]).exp())
    result, (_, (_, inputs)) = lower(model, torch.randn(3, 4), {"x": {0: Dim("n")}})
    assert inputs == [TensorDesc(()), TensorDesc(("n", 4))]
    saved = io.BytesIO()
    torch.save(result.module, saved)
    x = torch.randn(7, 4)
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    for module in (result.module, loaded, copy.deepcopy(result.module)):
        assert difference(model(x), module(x)) is None


def test_a_vendor_s_ops_are_in_its_regions_with_nothing_between_them():
    model = Fn(lambda m, x: twice(twice(m.conv(x))).relu(), conv=nn.Conv2d(4, 4, 1))
    x = torch.randn(2, 4, 3, 3)
    result, ((region, _),) = lower(model, x, refuses=("conv2d",), passes=["builtin.OneDnnConv"])
    assert result.report["builtin.OneDnnConv"].effect_times == 1
    assert ops(region)["region_tests::twice"] == 2 and "contiguous" not in ops(region)
    assert difference(model(x), result.module(x)) is None


@pytest.mark.parametrize("refuses", [(), ("sin",)])
def test_a_fused_call_joins_a_region_if_the_engine_supports_all_of_it(refuses):
    @fxfusion.REG_FUSION_PASS(default=False)
    class Fuse(fxfusion.PatternFusionPass):
        @fxfusion.pattern
        def both(self, x):
            flat = fxfusion.call("reshape", x).sin()
            return flat, flat.cos()

        def replacement(self, match):
            return match.fuse()

    def forward(m, x):
        flat = x.exp().reshape(x.shape[0] * 2, 2).sin()
        return flat.cos() * flat

    model, x = Fn(forward), torch.randn(5, 4)
    result, seen = lower(model, torch.randn(3, 4), {"x": {0: Dim("n")}}, refuses=refuses, passes=["Fuse"])
    assert result.report["Fuse"].effect_times == 1
    assert [ops(region)["cos"] for region, _ in seen] == ([0, 0] if refuses else [1])
    assert reasons(result) == ["its sin stays in torch: no kernel"] * len(refuses)
    assert difference(model(x), result.module(x)) is None


def test_an_engine_gets_inputs_as_they_are_described():
    def compile(region):
        return lambda x: region(x.view(-1).view(x.shape))

    model, x = Fn(lambda m, x: x.t().tanh().exp()), torch.randn(3, 4)
    result, _ = lower(model, x, compile=compile, refuses=("t", "tanh"))
    assert result.report["engine.acme"].effect_times == 1
    assert difference(model(x), result.module(x)) is None


def test_results_are_the_caller_s_own_whatever_the_engine_returns():
    def compile(region):
        buffer = torch.empty(4, 3).t()
        return lambda x: (buffer.copy_(region(x)[0]), x)

    model, x = Fn(lambda m, x: (x.exp(), x * 1)), torch.randn(3, 4)
    module = lower(model, x, compile=compile)[0].module
    first, same = module(x)
    module(x + 1)
    assert torch.equal(first, x.exp()) and first.is_contiguous() and same.data_ptr() != x.data_ptr()


def test_the_engine_s_weights_are_a_snapshot():
    def compile(region):
        (held,) = region.buffers()
        held.mul_(2)
        return lambda x: (x * held / 2,)

    model, x = Fn(lambda m, x: x * m.w, w=weight(3)), torch.randn(3)
    expected = model(x)
    module = lower(model, x, compile=compile)[0].module
    assert torch.equal(model(x), expected)
    model.w.data.zero_()
    assert difference(expected, module(x)) is None


@pytest.mark.parametrize("real", [True, False])
def test_a_region_is_tried_on_values_that_are_valid_for_it(real):
    tried = []
    model = Fn(lambda m, a, b, c: (a // b.abs(), torch.linalg.inv(c.tanh())))
    inputs = torch.tensor([7, 9]), torch.tensor([2, -4]), torch.eye(3)
    result, _ = lower(
        torch.fx.symbolic_trace(model),
        inputs if real else tuple(map(TensorDesc.of, inputs)),
        compile=lambda region: lambda *given: tried.append(given) or region(*given),
    )
    assert result.report["engine.acme"].effect_times == 1
    assert len(tried) == 1 + real  # with real values, the finished module is checked too
    assert any(torch.equal(given, inputs[2].tanh()) for given in tried[0]) == real


@pytest.mark.parametrize("refuses", [(), ("region_tests::on_device",)])
def test_an_op_that_must_not_run_at_build_time_does_not(refuses):
    CALLS.clear()
    result, _ = lower(Fn(lambda m, x: on_device(x).exp()), torch.randn(3), refuses=refuses)
    assert result.report["engine.acme"].effect_times == 1 and not CALLS


@pytest.mark.parametrize(
    ("compile", "message"),
    [
        (lambda region: 1 / 0, "ZeroDivisionError"),
        (lambda region: Reject("too small"), "too small"),
        (lambda region: None, "returned NoneType"),
        (lambda region: lambda: (), "fails on the example inputs: TypeError"),
        (lambda region: lambda x: x.exp(), "a tuple of tensors is needed"),
        (lambda region: lambda x: (x, x), "gives 2 results"),
        (lambda region: lambda x: (x.numpy(),), "ndarray"),
        (lambda region: lambda x: (x[1:],), r"the shape [2]"),
        (lambda region: lambda x: (x.double(),), "torch.float64"),
        (lambda region: lambda x: (x.exp_(),), "writes to its inputs"),
    ],
)
def test_a_region_that_is_compiled_badly_stays_in_torch(compile, message):
    x = torch.ones(3)
    with nullcontext() if message == "too small" else pytest.warns(UserWarning, match=re.escape(message)):
        result, _ = lower(Fn(lambda m, x: x.exp()), x, compile=compile)
    (reason,) = reasons(result)
    assert "Acme.compile" in reason and message in reason
    assert ops(result.module) == {"exp": 1} and torch.equal(x, torch.ones(3))


def test_a_module_that_baked_in_the_example_s_size_raises_for_another():
    result, _ = lower(
        Fn(lambda m, x: x.exp()), torch.ones(3), {"x": {0: Dim("n")}}, lambda region: lambda x: region(x[:3])
    )
    with pytest.raises(PassError, match=r"Acme.compile.*\[3\], where the region has \[5\]"):
        result.module(torch.ones(5))


def test_supports_that_raises_names_the_class_and_the_node():
    with pytest.raises(PassError, match=r"engine.acme at node exp.*Acme.supports raised KeyError"):
        lower(Fn(lambda m, x: x.exp()), torch.ones(3), supports=lambda self, node: node["weight"])


def test_supports_cannot_narrow_a_dynamic_size():
    dims = {"x": {0: Dim("n")}}
    result, seen = lower(
        Fn(lambda m, x: x.exp()), torch.ones(3), dims, supports=lambda self, node: node.shape[0] < 8
    )
    assert not seen and len(reasons(result)) == 1
    assert result.module(torch.ones(9)).shape == (9,)


def test_compiled_weights_refuse_state_dicts_and_conversions():
    model, ids = nn.Sequential(nn.Embedding(5, 3), nn.ReLU()).eval(), torch.tensor([1, 4])
    module = lower(model, ids)[0].module
    for action in (module.state_dict, lambda: module.load_state_dict({}), nn.Sequential(module).state_dict):
        with pytest.raises(InputError, match="which Acme has compiled in"):
            action()
    with pytest.raises(InputError, match="cannot be converted"):
        module.half()
    assert difference(model(ids), module.to("cpu", torch.float32)(ids)) is None
    assert difference(model(ids), fxfusion.optimize(module, ids)(ids)) is None


def test_regions_without_weights_leave_the_state_dict_whole():
    x = torch.randn(2, 3)
    models = [nn.Sequential(nn.Linear(3, 3), nn.ReLU()).eval() for _ in range(2)]
    first, second = (lower(model, x, refuses=("linear",))[0].module for model in models)
    first.load_state_dict(second.state_dict())
    assert difference(models[1](x), first(x)) is None
