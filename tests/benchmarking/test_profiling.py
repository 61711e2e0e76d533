import io

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, weight
from torch import nn

import fxfusion
from fxfusion import REG_FUSION_PASS, REG_TARGET, ConfigError, InputError, PatternFusionPass, Target, pattern


def profile(*args, **settings):
    return fxfusion.profile(*args, seconds=0, **settings)


def flops(result):
    return sum(row.flops for row in result.rows)


def layers(m, x):
    for layer in m.layers:
        y = layer(x)
        x = x + y.sin().view(-1, 16) * y.cos()
    return m.head(x).exp().neg()


def stack():
    return Fn(layers, layers=nn.ModuleList(nn.Linear(16, 16) for _ in range(3)), head=nn.Linear(16, 8))


STACK_FLOPS = 2 * 4 * 16 * (3 * 16 + 8)


@pytest.mark.parametrize("target", ["portable", "native", "codegen"])
def test_rows_have_times_flops_and_the_models_lines(target):
    result = profile(stack(), torch.randn(4, 16), target=target)
    products = [row for row in result.rows if row.flops]
    assert len(products) == 4 and flops(result) == STACK_FLOPS
    assert all(row.seconds > 0 and row.gflops == row.flops / row.seconds / 1e9 for row in products)
    assert "test_profiling.py" in products[0].source and "y = layer(x)" in products[0].source
    assert result.seconds == sum(row.seconds for row in result.rows)
    assert "GFLOP/s" in str(result) and " test_profiling.py:" in str(result)


@pytest.mark.parametrize("target", ["portable", "native", "codegen"])
def test_flops_of_convs_attention_and_large_linears(target):
    def forward(m, x):
        y = m.grouped(m.first(x)).relu()
        y = (m.second(y) + y).relu().flatten(2).unsqueeze(1)
        return m.wide(F.scaled_dot_product_attention(y, y, y))

    convs = {"first": nn.Conv2d(3, 32, 3), "grouped": nn.Conv2d(32, 32, 5, padding=2, groups=4)}
    model = Fn(forward, **convs, second=nn.Conv2d(32, 32, 1), wide=nn.Linear(256, 512))
    wanted = 2 * 256 * 32 * (3 * 9 + 8 * 25 + 32) + 4 * 32 * 32 * 256 + 2 * 32 * 256 * 512
    assert flops(profile(model, torch.randn(1, 3, 18, 18), target=target)) == wanted


@pytest.mark.parametrize("target", ["portable", "native"])
def test_a_chain_that_each_layer_has_is_listed_once(target):
    result = profile(stack(), torch.randn(4, 16), target=target)
    found = {chain.ops: chain.count for chain in result.chains}
    assert found == {("sin", "cos", "mul", "add"): 3, ("exp", "neg"): 1}
    rest = sum(row.seconds for row in result.rows if not row.flops)
    assert sum(chain.seconds for chain in result.chains) == pytest.approx(rest)
    assert result.chains[0].seconds >= result.chains[1].seconds


@pytest.mark.parametrize("target", ["portable", "native"])
def test_a_chain_that_a_pass_fuses_is_no_longer_listed(target):
    @REG_FUSION_PASS()
    class Tail(PatternFusionPass):
        @pattern
        def tail(self, x):
            return x.exp().neg()

        def replacement(self, match):
            return match.fuse()

    result = profile(stack(), torch.randn(4, 16), target=target)
    assert [chain.count for chain in result.chains] == [3]
    assert sum(sorted(row.ops) == ["exp", "neg"] for row in result.rows) == 1


@pytest.mark.parametrize("target", ["native", "codegen"])
def test_an_optimised_module_is_timed_as_it_is_at_the_given_size(target):
    module = fxfusion.optimize(
        stack(), torch.randn(4, 16), dynamic_shapes=({0: torch.export.Dim("n")},), target=target
    )
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    for each in (module, torch.load(file, weights_only=False)):
        result = profile(each, torch.randn(12, 16))
        assert flops(result) == 3 * STACK_FLOPS
        assert any(row.name == "product" for row in result.rows) == (target == "codegen")
    with pytest.raises(InputError):
        profile(module, torch.randn(12, 15))


@pytest.mark.parametrize("target", ["onnxruntime", "inductor"])
def test_a_region_that_does_not_time_its_steps_is_one_row(target):
    if target == "onnxruntime":
        pytest.importorskip(target)
    model = Fn(lambda m, x: x.sin() * x)
    (row,) = profile(model, torch.randn(4, 16), target=target).rows
    assert row.name.lower() == f"region of {target}" and row.seconds > 0 and row.gflops is None


def test_any_engine_can_time_its_steps():
    class Timed(nn.Module):
        def __init__(self, region):
            super().__init__()
            self.region = region

        def forward(self, *inputs):
            return self.region(*inputs)

        def timed_call(self, *inputs):
            return self(*inputs), [("dma", 0.5, 0, []), ("mac", 2.0, 4 * 10**9, [("sin", "net.py:3")])]

    @REG_TARGET("acme")
    class Acme(Target):
        def supports(self, node):
            return node.op == "sin"

        def compile(self, region, inputs):
            return Timed(region)

    dma, mac, cos = profile(Fn(lambda m, x: x.sin().cos()), torch.randn(4), target="acme").rows
    assert (dma.name, dma.seconds, cos.name) == ("dma", 0.5, "cos")
    assert (mac.name, mac.gflops, mac.ops, mac.source) == ("mac", 2.0, ("sin",), "net.py:3")


def test_state_inputs_and_random_numbers_are_left_alone():
    def forward(m, x, *, scale):
        m.count.add_(1)
        x.mul_(scale)
        return {"y": torch.cond(x.sum() > 0, torch.sin, torch.cos, (x @ m.w,)) + torch.rand(4) + m.count}

    model, x = Fn(forward, count=torch.zeros(()), w=weight(4, 4)), torch.ones(4, 4)
    module = fxfusion.optimize(model, x, {"scale": 2.0}, freeze=False)
    state = torch.get_rng_state()
    assert "cond" in " ".join(row.name for row in profile(module, x, {"scale": 2.0}).rows)
    assert model.count == 0 and x.eq(1).all() and torch.equal(state, torch.get_rng_state())


def test_a_model_of_torchs_own_layers_has_their_names_for_lines():
    (row,) = profile(nn.Sequential(nn.Linear(2, 2)).eval(), torch.ones(2), target="portable").rows
    assert row.source == "in 0"


def test_a_model_with_no_work_prints():
    assert "0 calls" in str(profile(nn.Identity().eval(), torch.randn(2)))


def test_mistakes():
    with pytest.raises(InputError, match="profile needs example inputs"):
        profile(stack())
    with pytest.raises(ConfigError, match="seconds"):
        fxfusion.profile(stack(), torch.randn(4, 16), seconds=-1)
    with pytest.raises(InputError, match="CPU only"):
        profile(stack().to("meta"), torch.randn(4, 16, device="meta"))
