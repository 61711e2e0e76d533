import operator
import runpy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch.testing import assert_close

import fxfusion
from fxfusion import REG_DECOMPOSE_PASS, REG_FUSION_PASS, DecomposePass, PatternFusionPass, pattern
from fxfusion.capturing.compiled import fake_of, inference_of
from fxfusion.ir.ops import op_name

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
both_hooks = pytest.mark.parametrize("hook", ["pre", "post"])


@torch.library.custom_op("inductor_test::scale", mutates_args=["out"])
def scale(out: torch.Tensor, x: torch.Tensor, factor: float) -> None:
    out.copy_(x * factor)


@torch.library.custom_op("inductor_test::scale_relu", mutates_args=["out"])
def scale_relu(out: torch.Tensor, x: torch.Tensor, factor: float) -> None:
    out.copy_((x * factor).relu())


class Trial:
    """Runs a pass on the graph that a hook gets, and then that graph as it is, which needs no C++ compiler."""

    def __init__(self, hook, passes, function, dynamic=None):
        self.graph_pass, self.function, self.graphs = fxfusion.inductor_pass(passes), function, 0
        post = aot_autograd(
            fw_compiler=self.rewrite,
            decompositions=select_decomp_table(),
            keep_inference_input_mutations=True,
        )
        self.compiled = torch.compile(
            function, backend=self.rewrite if hook == "pre" else post, dynamic=dynamic
        )

    def rewrite(self, module, examples):
        guards = inference_of(module.graph).symbols.env.guards
        count, before = len(guards), {n: (n.target, n.args, dict(n.meta)) for n in module.graph.nodes}
        self.graph_pass(module.graph)
        module.graph.lint()
        module.recompile()
        assert len(guards) == count
        calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
        self.new = [node for node in calls if node not in before]
        assert all(fake_of(node) is not None for node in self.new)
        self.kept = [node for node in calls if node in before]
        assert all(n.target == before[n][0] and n.meta.keys() == before[n][2].keys() for n in self.kept)
        self.graphs += 1
        return module.forward

    def check(self, *inputs, **tolerances):
        own, reference = ([x.clone() for x in inputs] for _ in range(2))
        actual, expected = self.compiled(*own), self.function(*reference)
        assert_close((actual, own), (expected, reference), **tolerances)
        return actual

    @property
    def fired(self):
        return sum(len(report.rewrites) for report in self.graph_pass.reports)

    @property
    def new_ops(self):
        return Counter(map(op_name, self.new))


def decomposing(op, replacement):
    body = {"replacement": lambda self, node: replacement(node)}
    return REG_DECOMPOSE_PASS([op])(type("Decompose", (DecomposePass,), body))


def matrices(rows=3):
    return torch.randn(rows, 4), torch.randn(4, 4), torch.randn(4)


@pytest.mark.parametrize("hook", ["pre_grad_custom_pass", "post_grad_custom_pre_pass"])
def test_matmul_add_fires_inside_inductor(matmul_add, hook):
    graph_pass, inputs = fxfusion.inductor_pass([matmul_add]), matrices()
    with config.patch({hook: graph_pass, "force_disable_caches": True}):
        actual = torch.compile(lambda a, b, c: a @ b + c)(*inputs)
    assert_close(actual, inputs[0] @ inputs[1] + inputs[2])
    assert [report["MatMulAdd"].effect_times for report in graph_pass.reports] == [1]


@both_hooks
def test_only_the_match_changes_and_no_size_is_guarded(matmul_add, hook):
    def function(a, b, c):
        product = a.sin().float() @ b
        rows = product.size(0)
        left, right = (product + c).relu_().chunk(2, 1)
        return F.layer_norm(left * right, (2,)).view(rows * 2), a[1:]

    trial = Trial(hook, [matmul_add], function, dynamic=True)
    for rows in (5, 9):
        trial.check(*matrices(rows))
    assert (trial.graphs, trial.new_ops["addmm"]) == (1, 1)
    assert [node.meta["origin"].pass_name for node in trial.new if op_name(node) == "addmm"] == ["MatMulAdd"]
    assert not trial.new_ops.keys() - {"addmm", "operator.mul"}
    assert not any("matmul" in op_name(node) for node in trial.kept)


def test_a_post_grad_replacement_is_decomposed_with_its_sizes_and_constants():
    def by_hand(node):
        x = node["input"]
        product = F.linear(x.reshape(x.shape[0] * x.shape[1], 4), torch.eye(4) * 2)
        return (2 * F.sigmoid(product) - 1).reshape(x.shape).double().float()

    trial = Trial(
        "post", [decomposing("tanh", by_hand)], lambda x: (x * torch.ones(4)).tanh() + 1, dynamic=True
    )
    for shape in ((3, 5, 4), (7, 2, 4)):
        trial.check(torch.randn(shape))
    assert (trial.graphs, trial.fired) == (1, 1), trial.graph_pass.reports
    assert {"matmul", "prims::convert_element_type"} <= trial.new_ops.keys()
    assert not {"linear", "to"} & trial.new_ops.keys()


def test_an_op_that_is_decomposed_matches_only_before_grad():
    def by_hand(node):
        return node["input"] * node["input"].sigmoid() * torch.ones(4)

    passes, x = [decomposing("silu", by_hand)], torch.randn(3, 4)
    for hook, times in (("pre", 1), ("post", 0)):
        trial = Trial(hook, passes, lambda x: F.silu(x))
        trial.check(x)
        assert trial.fired == times


@both_hooks
def test_a_view_still_gets_the_layout_that_it_needs(hook):
    transposed = decomposing("exp", lambda node: node["input"].t().contiguous().exp().t())
    trial = Trial(hook, [transposed], lambda x: (x.exp().view(-1), x.cos().exp()))
    assert trial.check(torch.randn(3, 4))[1].is_contiguous()
    assert trial.fired == 2


@both_hooks
def test_an_in_place_op_does_not_reach_a_value_that_is_now_shared(hook):
    def function(x):
        first, second = x.sin(), x.sin()
        first.mul_(3)
        return first + second.cos()

    trial = Trial(hook, ["builtin.CommonSubexpressions"], function)
    trial.check(torch.randn(3, 4))
    assert trial.fired == 1


@both_hooks
def test_no_rewrite_crosses_a_write_to_an_input(matmul_add, hook):
    def function(a, b, c):
        product = a @ b
        a.mul_(2)
        return product + c, a @ b + c

    trial = Trial(hook, [matmul_add], function)
    trial.check(*matrices())
    assert trial.fired == (1 if hook == "pre" else 2)


def test_pre_grad_rewrites_stay_within_their_regions(matmul_add):
    def function(a, b, c):
        with torch.no_grad():
            fixed, product = a @ b + c, a @ b
        with torch.autocast("cpu", torch.bfloat16):
            mixed = a @ b + c
        return fixed, product + c, mixed

    trial = Trial("pre", [matmul_add], function)
    results = trial.check(*(x.requires_grad_() for x in matrices()))
    assert [x.requires_grad for x in results] == [False, True, True]
    assert trial.fired == 1


@both_hooks
def test_the_default_pipeline_keeps_attention_right(hook):
    def function(x, wq, wk, wv):
        q, k, v = (F.linear(x, w).view(2, -1, 2, 4).transpose(1, 2) for w in (wq, wk, wv))
        mixed = ((q @ k.transpose(-1, -2)) * 0.5).softmax(-1) @ v
        return F.dropout(mixed.transpose(1, 2).contiguous().view(x.shape), training=False) * 1 + x

    trial = Trial(hook, None, function)
    trial.check(torch.randn(2, 5, 8), *torch.randn(3, 8, 8), atol=1e-4, rtol=1e-4)
    assert trial.fired


def test_a_replacement_that_writes_is_made_pure_after_grad():
    def by_hand(node):
        out = torch.zeros_like(node["input"])
        out[:] = node["input"].cos()
        return out

    trial = Trial("post", [decomposing("cos", by_hand)], lambda x: x.cos())
    trial.check(torch.randn(3))
    assert trial.fired


def scale_then_relu(x):
    out = torch.empty_like(x)
    scale(out, x, 3.0)
    return out.relu()


@pytest.fixture
def fuse_scale():
    @REG_FUSION_PASS()
    class FuseScale(PatternFusionPass):
        @pattern
        def scale_then_relu(self, out, x, factor: float):
            scale(out, x, factor)
            return out.relu()

        def replacement(self, match):
            scale_relu(match["out"], match["x"], match["factor"])
            return match["out"]

    return FuseScale


@pytest.mark.parametrize("v2", [False, True])
def test_a_mutating_custom_op_is_matched_under_auto_functionalized(fuse_scale, v2):
    with config.patch(enable_auto_functionalized_v2=v2):
        trial = Trial("post", [fuse_scale], scale_then_relu)
        trial.check(torch.randn(3, 4))
    called = [node.args[0] for node in trial.new + trial.kept if "auto_functionalized" in str(node.target)]
    assert called == [torch.ops.inductor_test.scale_relu.default]
    assert [node.target for node in trial.new[1:]] == [operator.getitem]


def test_a_write_to_part_of_a_tensor_is_left_alone(fuse_scale):
    def function(x):
        out = torch.zeros_like(x)
        scale(out[1:], x[1:], 3.0)
        return out.relu()

    trial = Trial("post", [fuse_scale], function)
    trial.check(torch.randn(3, 4))
    assert not trial.fired


def test_a_mutating_custom_op_is_decomposed_into_the_input_that_it_wrote():
    def function(out, x):
        scale(out, x, 3.0)
        return out + 1

    trial = Trial("post", [decomposing(scale, lambda node: node["x"] * node["factor"])], function)
    trial.check(torch.randn(3), torch.randn(3))
    assert trial.new_ops == {"mul": 1}


PASS_FILE = """
import fxfusion

def helper(x):
    return x * {}

@fxfusion.REG_DECOMPOSE_PASS(["neg"])
class Negate(fxfusion.DecomposePass):
    def replacement(self, node):
        return helper(node["input"])
"""


def test_uuid_follows_source_options_and_order(matmul_add, tmp_path):
    def uuid(factor=-1, order=1, **settings):
        (tmp_path / "negate.py").write_text(PASS_FILE.format(factor))
        negate = runpy.run_path(str(tmp_path / "negate.py"))["Negate"]
        return fxfusion.inductor_pass([negate, matmul_add][::order], **settings).uuid()

    assert uuid() == uuid()
    others = [
        uuid(factor=-1.0),
        uuid(order=-1),
        uuid(switches={"Negate": "off"}),
        uuid(options={"bits": 4}),
        uuid(options={"bits": 8}),
        uuid(options={"bits": torch.ones(2000)}),
        uuid(options={"bits": torch.ones(2000).index_fill(0, torch.tensor(1000), 2)}),
    ]
    assert len({uuid(), None, *others}) == len(others) + 2
    assert uuid(options={"stream": (line for line in "")}) is None
