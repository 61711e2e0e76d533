import runpy
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, randomized, weight
from torch import fx, nn

import fxfusion
from fxfusion import (
    REG_DECOMPOSE_PASS,
    REG_FUSION_PASS,
    CustomPassStage,
    DecomposePass,
    FusionBasePass,
    InputError,
    PassError,
    PassRunner,
    SubgraphBoundary,
    SubgraphRewriter,
    TensorDesc,
)
from fxfusion.diagnostics import program


def swap(op, make, **registration):
    """A pass that replaces each call to ``op`` with ``make(node)``."""

    @REG_DECOMPOSE_PASS([op], name="Swap", **registration)
    class Swap(DecomposePass):
        def replacement(self, node):
            return make(node)

    return Swap


def verified(rule, model, *inputs, **keywords):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Could not (verify|compare)")
        return PassRunner(passes=[rule], verify=True).run(model, inputs, **keywords)


def square():
    return torch.randn(6, 6)


# Each: the model, its input, the op, its wrong replacement, and the values that give it away.
WRONG = {
    "wrong axis": (lambda s, x: x.softmax(-1), square, "softmax", lambda n: n["input"].softmax(0), "example"),
    "ignored alpha": (
        lambda s, x: torch.add(x, x.sin(), alpha=3),
        square,
        "add",
        lambda n: n["input"] + n["other"],
        "example",
    ),
    "swapped operands": (
        lambda s, x: x @ x.sin(),
        square,
        "matmul",
        lambda n: n["other"] @ n["input"],
        "example",
    ),
    "untransposed weight": (
        lambda s, x: F.linear(x, s.w),
        square,
        "linear",
        lambda n: n["input"] @ n["weight"],
        "example",
    ),
    "biased variance": (
        lambda s, x: x.var(-1),
        square,
        "var",
        lambda n: n["input"].var(-1, correction=0),
        "example",
    ),
    "sigmoid for gelu": (
        lambda s, x: F.gelu(x),
        square,
        "gelu",
        lambda n: n["input"] * (1.702 * n["input"]).sigmoid(),
        "example",
    ),
    "half precision": (
        lambda s, x: x.exp(),
        square,
        "exp",
        lambda n: n["input"].half().exp().float(),
        "example",
    ),
    "new NaN": (lambda s, x: x.square(), square, "pow", lambda n: (2 * n["input"].log()).exp(), "example"),
    "right for positives": (
        lambda s, x: x.abs(),
        lambda: torch.rand(6, 6),
        "abs",
        lambda n: n["input"] * 1,
        "random",
    ),
    "right for zeros": (
        lambda s, x: x.sin(),
        lambda: torch.zeros(6, 6),
        "sin",
        lambda n: n["input"].tanh(),
        "random",
    ),
    "right below six": (
        lambda s, x: F.relu6(F.linear(x, s.w / 20)),
        square,
        "hardtanh",
        lambda n: n["input"].relu(),
        "random",
    ),
    "wrong epsilon": (
        lambda s, x: F.layer_norm(x, [6]),
        lambda: 4 * square(),
        "layer_norm",
        lambda n: F.layer_norm(n["input"], [6], eps=1e-12),
        "random",
    ),
    "truncated division": (
        lambda s, x: x // 3,
        lambda: torch.arange(12),
        "floor_divide",
        lambda n: torch.div(n["input"], 3, rounding_mode="trunc"),
        "random",
    ),
    "dropped mask": (
        lambda s, x: s.w.masked_fill(x[None] == 0, -1e9),
        lambda: torch.ones(6, dtype=torch.long),
        "masked_fill",
        lambda n: n["input"] * 1,
        "random",
    ),
    "dropped dropout": (
        lambda s, x: F.dropout(x, 0.5),
        square,
        "dropout",
        lambda n: n["input"] * 1,
        "example",
    ),
    "other rate": (
        lambda s, x: F.dropout(x, 0.5),
        square,
        "dropout",
        lambda n: F.dropout(n["input"], 0.1),
        "example",
    ),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_pass_is_caught_and_reproduced(case, tmp_path):
    forward, make_input, op, make, values = WRONG[case]
    model, x, rule = Fn(forward, w=weight(6, 6)), make_input(), swap(op, make)
    assert PassRunner(passes=[rule], verify=False).run(model, (x,)).report["Swap"].effect_times == 1
    with pytest.raises(PassError, match=f"pass Swap .*verify failed on (the )?{values} values.*tolerance="):
        fxfusion.optimize(model, x, passes=[rule])
    with pytest.raises(PassError, match=f"verify failed on (the )?{values} values") as caught:
        verified(rule, model, x)
    assert caught.value.pass_name == "Swap"
    (tmp_path / "script.py").write_text(caught.value.reproducer)
    with pytest.raises(AssertionError, match=r"error|NaN|differ"):
        runpy.run_path(str(tmp_path / "script.py"))


def test_the_error_names_the_node_the_line_and_the_size():
    def forward(self, x):
        return x.relu()

    with pytest.raises(PassError, match=r"pass Swap at node relu \(.*x\.relu\(\).*largest error is 0\.25"):
        verified(swap("relu", lambda n: n["input"].relu() + 0.25), Fn(forward), square())


def test_large_values_of_a_reproducer_go_into_the_dump_folder(tmp_path):
    rule = swap("linear", lambda n: n["input"] @ n["weight"].constant)
    with pytest.raises(PassError) as caught:
        fxfusion.optimize(
            nn.Linear(64, 64).eval(), torch.randn(2, 64), passes=[rule], verify=True, dump_dir=tmp_path
        )
    assert len(caught.value.reproducer) < 2000
    assert len(list(tmp_path.glob("reproducer_*.pt"))) == 1
    with pytest.raises(AssertionError, match="largest error"):
        exec(caught.value.reproducer, {})


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_the_tolerance_follows_the_dtype(dtype):
    model, x = Fn(lambda s, x: F.silu(x)), square().to(dtype)
    report = verified(swap("silu", lambda n: n["input"] * n["input"].sigmoid()), model, x).report
    assert report.notes[0] == "Verified 1 of 1 rewrites."
    off = {torch.float64: 1e-5, torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.12}[dtype]
    with pytest.raises(PassError):
        verified(swap("silu", lambda n: F.silu(n["input"]) * (1 + off)), model, x)


def test_a_lossy_pass_has_its_own_tolerance():
    model, x = Fn(lambda s, x: x.tanh()), square()
    assert verified(
        swap("tanh", lambda n: n["input"].tanh() * 1.01, tolerance=0.02), model, x
    ).report.rewrites
    with pytest.raises(PassError, match=r"the tolerance is 0\.02"):
        verified(swap("tanh", lambda n: n["input"].tanh() * 1.03, tolerance=0.02), model, x)


def test_rewrites_before_infer_shape_are_covered():
    rule = swap("relu", lambda n: n["input"].abs(), stage=CustomPassStage.BEFORE_INFER_SHAPE)
    with pytest.raises(PassError, match="verify failed"):
        verified(rule, fx.symbolic_trace(nn.Sequential(nn.ReLU())), square())


def test_whole_graph_passes_are_covered():
    @REG_FUSION_PASS()
    class Whole(FusionBasePass):
        def run(self, graph):
            SubgraphRewriter(graph).replace(SubgraphBoundary(graph.nodes), lambda x: (x.sin(), x.sin()))

    with pytest.raises(PassError, match="replacement for `cos` differs"):
        verified(Whole, Fn(lambda s, x: (x.sin(), x.cos())), square())


def test_dynamic_sizes_are_verified_at_the_example():
    model, dims = Fn(lambda s, x: x.mean(0)), {"dynamic_shapes": ({0: torch.export.Dim("n")},)}
    assert verified(swap("mean", lambda n: n["input"].sum(0) / n["input"].shape[0]), model, square(), **dims)
    with pytest.raises(PassError):
        verified(
            swap("mean", lambda n: n["input"].sum(0) / (n["input"].shape[0] + 1)), model, square(), **dims
        )


def test_a_replacement_that_raises_is_a_failure():
    rule = swap("embedding", lambda n: F.embedding(n["indices"] + 5, n["weight"]))
    with pytest.raises(PassError, match="the replacement raises IndexError"):
        verified(rule, nn.Embedding(5, 3), torch.arange(5))


def branching(self, x):
    return torch.cond(x.sum() > 1e6, lambda y: y.sigmoid(), lambda y: y.cos(), (x * 2,))


def autocasting(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x @ x).sigmoid().float()


@pytest.mark.parametrize("forward", [branching, autocasting])
def test_bodies_are_covered(forward):
    right = swap("sigmoid", lambda n: 1 / (1 + (-n["input"]).exp()))
    assert verified(right, Fn(forward), square()).report.notes[0] == "Verified 1 of 1 rewrites."
    with pytest.raises(PassError) as caught:
        verified(swap("sigmoid", lambda n: n["input"].tanh()), Fn(forward), square())
    with pytest.raises(AssertionError), torch.autocast("cpu", enabled=False):
        exec(caught.value.reproducer, {})


def test_a_branch_that_cannot_run_is_reported():
    def forward(self, ids):
        return torch.cond(ids.max() < 4, lambda i: self.table(i).relu(), lambda i: self.table(i % 4), (ids,))

    runner = PassRunner(passes=[swap("relu", lambda n: n["input"].clamp(min=0))], verify=True)
    with pytest.warns(UserWarning, match="Could not verify 1 of the rewrites by Swap: `embedding` fails"):
        result = runner.run(Fn(forward, table=nn.Embedding(4, 2)), (torch.tensor([1, 9]),))
    assert result.report.notes[0] == "Verified 0 of 1 rewrites."


def test_another_way_to_draw_is_reported_and_not_failed():
    rule = swap("dropout", lambda n: n["input"] * (torch.rand_like(n["input"]) > 0.5) * 2)
    with pytest.warns(UserWarning, match="draws its random numbers in another way"):
        PassRunner(passes=[rule], verify=True).run(nn.Dropout(), (square(),))


# Each is right where it is applied, and wrong or fragile on careless random values.
RIGHT = {
    "same draws": (lambda s, x: F.dropout(x, 0.5), "dropout", lambda n: F.dropout(n["input"] * 2, 0.5) / 2),
    "known positive": (lambda s, x: x.exp().t().abs(), "abs", lambda n: n["input"] * 1),
    "logarithm of positives": (
        lambda s, x: (x.exp() * x.sigmoid()).log(),
        "log",
        lambda n: n["input"]["input"].log() + n["input"]["other"].log(),
    ),
    "root": (lambda s, x: (x * x).rsqrt(), "rsqrt", lambda n: 1 / n["input"].sqrt()),
    "indices": (lambda s, x: F.embedding(x.argmax(0), s.w), "embedding", lambda n: n["weight"][n["indices"]]),
    "fully masked row": (
        lambda s, x: x.masked_fill(torch.ones(6, 6).triu() > 0, -torch.inf).softmax(-1),
        "softmax",
        lambda n: n["input"].log_softmax(-1).exp().nan_to_num(),
    ),
    "underflow": (
        lambda s, x: x.mul(5).softmax(-1).log(),
        "log",
        lambda n: n["input"]["input"].log_softmax(-1),
    ),
    "cancellation": (
        lambda s, x: (x + 3e3).var(-1),
        "var",
        lambda n: (n["input"] - n["input"].mean(-1, keepdim=True)).square().sum(-1) / 5,
    ),
    "frozen weight": (
        lambda s, x: F.linear(x, s.w),
        "linear",
        lambda n: n["input"] @ n["weight"].constant.t(),
    ),
}


@pytest.mark.parametrize("case", RIGHT)
def test_a_right_pass_raises_no_alarm(case):
    forward, op, make = RIGHT[case]
    report = verified(swap(op, make), Fn(forward, w=weight(6, 6)), square()).report
    assert report.notes[0] == "Verified 1 of 1 rewrites."


def test_values_are_those_at_the_time_of_the_read():
    def forward(self, ids):
        ids[:2].sub_(100)
        rows = self.table(ids)
        ids[:2].add_(1000)
        return rows

    rule = swap("embedding", lambda n: n["weight"][n["indices"]])
    assert verified(rule, Fn(forward, table=nn.Embedding(4, 2)), torch.tensor([101, 102, 3])).report.rewrites


def test_a_rewritten_value_keeps_what_is_written_to_it_later():
    def forward(self, x):
        ids = x.neg()
        ids[:2].add_(100)
        return self.table(ids)

    @REG_DECOMPOSE_PASS(["neg", "embedding"])
    class Both(DecomposePass):
        def replacement(self, node):
            return node["input"] * -1 if node.op == "neg" else node["weight"][node["indices"]]

    report = verified(Both, Fn(forward, table=nn.Embedding(4, 2)), torch.tensor([99, 98, -3])).report
    assert report.notes[0] == "Verified 2 of 2 rewrites."


@pytest.mark.parametrize("traced", [False, True])
def test_the_model_the_inputs_and_the_generator_stay_as_they_were(traced):
    def forward(self, x):
        x.mul_(2)
        return F.dropout(self.norm(x), 0.5).relu()

    model, x = randomized(Fn(forward, norm=nn.BatchNorm1d(6))).train(), square()
    model = fx.symbolic_trace(model) if traced else model
    before = (
        {name: tensor.clone() for name, tensor in model.state_dict().items()},
        x.clone(),
        torch.get_rng_state(),
    )
    assert verified(swap("relu", lambda n: n["input"].clamp(min=0)), model, x).report.rewrites
    torch.testing.assert_close((dict(model.state_dict()), x, torch.get_rng_state()), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (None, "needs example inputs"),
        ((TensorDesc((2, 3), torch.float32),), "is a TensorDesc"),
        ((torch.empty(2, 3, device="meta"),), "is a meta tensor"),
    ],
)
def test_without_real_values_there_is_a_clear_error(inputs, message):
    with pytest.raises(InputError, match=message):
        fxfusion.optimize(fx.symbolic_trace(nn.Sequential(nn.ReLU())), inputs, verify=True)


def test_the_work_grows_linearly(monkeypatch):
    calls, run = [], program.run_node
    monkeypatch.setattr(program, "run_node", lambda *args: calls.append(None) or run(*args))

    def work(length):
        calls.clear()
        model = fx.symbolic_trace(nn.Sequential(*(nn.Tanh() for _ in range(length))))
        verified(swap("tanh", lambda n: n["input"].sinh() / n["input"].cosh()), model, square())
        return len(calls)

    assert work(80) < 4.2 * work(20)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("freeze", [True, False])
def test_the_default_pipeline_raises_no_alarm(dtype, freeze):
    def forward(self, ids, keep, image):
        x = self.table(ids) + self.norm(self.conv(image)).relu().flatten(2).transpose(1, 2)
        q, k, v = (layer(x).reshape(2, 4, 2, 4).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mask = (1 - keep[:, None, None].to(x.dtype)) * torch.finfo(x.dtype).min
        y = ((q @ k.transpose(-1, -2) / 2 + mask).softmax(-1) @ v).transpose(1, 2).flatten(2)
        return y * (y.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() + x

    linears = {name: nn.Linear(8, 8) for name in "qkv"}
    model = Fn(forward, table=nn.Embedding(9, 8), conv=nn.Conv2d(3, 8, 3), norm=nn.BatchNorm2d(8), **linears)
    inputs = (
        torch.randint(9, (2, 4)),
        torch.tensor([[1, 1, 0, 0], [0] * 4]),
        torch.randn(2, 3, 4, 4).to(dtype),
    )
    report = PassRunner(verify=True, freeze=freeze).run(randomized(model).to(dtype), inputs).report
    count = len(report.rewrites)
    assert count and report.notes[0] == f"Verified {count} of {count} rewrites."


def test_a_fully_masked_row_in_half_precision_raises_no_alarm():
    mask = torch.zeros(2, 1, 8, 8, dtype=torch.float16)
    mask[:, :, :4] = torch.finfo(torch.float16).min
    model = Fn(lambda s, q, k, v, mask: (q @ k.mT / 2 + mask).softmax(-1) @ v)
    report = verified("builtin.Attention", model, *torch.randn(3, 2, 2, 8, 8).half(), mask).report
    assert report.notes[0] == "Verified 1 of 1 rewrites."
