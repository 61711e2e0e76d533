import pytest
import torch
from helpers import Fn, ops, weight
from making import make_pass, reasons, run
from torch import nn

import fxfusion
from fxfusion import REG_DECOMPOSE_PASS, REG_FUSION_PASS, SubgraphBoundary, SubgraphRewriter

RELU = Fn(lambda self, x: x.relu() + 1)


def relu_pass(replacing, **members):
    return make_pass(lambda self, x: x.relu(), lambda self, match: replacing(match["x"]), **members)


@pytest.mark.parametrize(
    ("replacing", "reason"),
    [
        (lambda x: x.clamp(min=0).sum(0), "shape of `relu` would change from float32[4, 4] to float32[4]"),
        (lambda x: x.clamp(min=0).double(), "dtype"),
        (lambda x: x.to("meta").clamp(min=0), "device"),
        (lambda x: x @ torch.ones(3, 3), "rejects its shapes or dtypes"),
        (lambda x: x @ torch.ones(4, 4, dtype=torch.float64), "must have one dtype"),
        (lambda x: (x, x), "gives 2 outputs"),
        (lambda x: x.clamp_(min=0), "mutate"),
        (lambda x: fxfusion.Reject("not today"), "not today"),
    ],
)
def test_a_bad_replacement_is_refused_whole(replacing, reason):
    module, entry = run(relu_pass(replacing), RELU, torch.randn(4, 4))
    assert reason in reasons(entry)
    assert ops(module) == {"relu": 1, "add": 1}


@pytest.mark.parametrize(
    "replacing", [lambda x: None, lambda x: 1 / 0, lambda x: x.no_such_method(), lambda x: 3]
)
def test_a_failing_hook_names_the_pass_the_node_and_the_line(replacing):
    def forward(self, x):
        return x.relu() + 1

    cls = relu_pass(replacing)
    with pytest.raises(fxfusion.PassError, match=rf"{cls.__name__} at node relu .*test_rewriting.py:\d+"):
        run(cls, Fn(forward), torch.randn(4))


@pytest.mark.parametrize(
    "replacing",
    [
        lambda x: nn.Hardtanh(0, 1e9)(x),
        lambda x: torch.maximum(x, torch.zeros(4)),
        lambda x: torch.fx.symbolic_trace(lambda y: y.clamp(min=0)),
        lambda x: x.clone().clamp_(min=0),
        lambda x: torch.zeros(4, 4).add_(x).clamp(min=0),
        lambda x: torch.stack([row.clamp(min=0) for row in x]),
    ],
)
def test_the_forms_of_a_replacement(replacing):
    x = torch.randn(4, 4)
    module, entry = run(relu_pass(replacing), RELU, x)
    assert (entry.effect_times, ops(module)["relu"]) == (1, 0)
    torch.testing.assert_close(module(x), RELU(x))  # a second call sees no state from the first


@pytest.mark.parametrize(
    "write",
    [lambda w: w.mul_(2), lambda w: w[0].zero_(), lambda w: w.numpy().fill(0), lambda w: w.data.add_(1)],
)
def test_a_constant_is_read_only(write):
    model = Fn(lambda self, x: x * self.w, w=weight(4))
    before = model.w.clone()
    cls = make_pass(
        lambda self, x, w: x * w,
        meet_requirements=lambda self, match: match["w"].constant is not None and write(match["w"].constant),
    )
    with pytest.raises(fxfusion.PassError, match="read-only"):
        run(cls, model, torch.randn(4))
    assert torch.equal(model.w, before)


@pytest.mark.parametrize(
    ("replacing", "effects"),
    [
        (lambda x: x.reshape(x.shape[0] * 4).clamp(min=0).reshape(x.shape), 1),
        (lambda x: torch.maximum(x, torch.zeros(x.shape[0], 1)), 1),
        (lambda x: x.reshape(12).clamp(min=0).reshape(x.shape), 0),
        (lambda x: x.clamp(min=0) if x.shape[0] < 8 else x, 0),
    ],
)
def test_a_dynamic_size_is_never_baked_in(replacing, effects):
    module, entry = run(
        relu_pass(replacing), RELU, torch.randn(3, 4), dynamic_shapes=({0: torch.export.Dim("n")},)
    )
    assert entry.effect_times == effects
    assert effects or "dynamic size" in reasons(entry)
    for size in (1, 20):
        x = torch.randn(size, 4)
        torch.testing.assert_close(module(x), RELU(x))


def test_an_input_that_comes_later_is_moved_up_and_a_cycle_is_refused():
    @REG_FUSION_PASS()
    class JoinSines(fxfusion.FusionBasePass):
        def run(self, graph):
            if len(sines := graph.find("sin")) == 2:
                SubgraphRewriter(graph).replace(
                    SubgraphBoundary(sines), lambda a, b: torch.stack([a, b]).sin().unbind()
                )

    module, _ = run(JoinSines, Fn(lambda self, x: x.sin().exp() + x.cos().sin()), torch.randn(3))
    assert ops(module)["sin"] == 1
    _, entry = run(JoinSines, Fn(lambda self, x: x.sin().exp().sin()), torch.randn(3))
    assert "cycle" in reasons(entry)


def test_an_op_with_several_results_is_decomposed():
    @REG_DECOMPOSE_PASS(["var_mean"])
    class Apart(fxfusion.DecomposePass):
        def replacement(self, node):
            return node["input"].var(node["dim"]), node["input"].mean(node["dim"])

    module, _ = run(Apart, Fn(lambda self, x: torch.var_mean(x, 1)[1] * 2), torch.randn(3, 4))
    assert ops(module) == {"mean": 1, "mul": 1}


def test_a_pass_does_not_rewrite_its_own_result_unless_it_is_recursive():
    def matching(self, x, power: int):
        return x**power

    def unrolled(self, match):
        return (
            match["x"] ** (match["power"] - 1) * match["x"] if match["power"] > 1 else fxfusion.Reject("done")
        )

    model, x = Fn(lambda self, x: x**4), torch.randn(3)
    assert run(make_pass(matching, unrolled), model, x)[1].effect_times == 1
    assert run(make_pass(matching, unrolled, recursive=True), model, x)[1].effect_times == 3


def test_passes_that_undo_each_other_are_named():
    there = relu_pass(lambda x: x.clamp(min=0))
    back = make_pass(lambda self, x: x.clamp(min=0), lambda self, match: match["x"].relu())
    with pytest.raises(fxfusion.PassError, match=rf"{there.__name__} and {back.__name__} undo each other"):
        fxfusion.optimize(RELU, (torch.randn(3),), passes=[there, back])


def test_a_long_graph_hits_no_recursion_limit():
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    for _ in range(1500):
        x = graph.call_method("relu", (graph.call_method("view", (x, -1)),))
    graph.output(x)
    _, entry = run(
        relu_pass(lambda x: x.clamp(min=0)), torch.fx.GraphModule(nn.Module(), graph), torch.randn(3)
    )
    assert entry.effect_times == 1500


@pytest.mark.parametrize(
    ("matching", "forward"),
    [
        (lambda self, x, w: x * (1 + w), lambda self, x: x * (1 + self.w)),
        (lambda self, x, w: x.sin() * x.sin() * w, lambda self, x: (x.sin() + 0) * x.sin() * self.w),
    ],
)
def test_in_the_default_pipeline_a_pattern_sees_the_model_as_written_and_then_cleaned(matching, forward):
    cls = make_pass(matching)
    report = fxfusion.PassRunner().run(Fn(forward, w=weight(3)), torch.randn(3)).report
    assert report[cls.__name__].match_times == 1


def test_a_replacement_reads_a_tensor_that_the_graph_reads_next():
    model = torch.fx.symbolic_trace(Fn(lambda self, x: x.relu() * self.zero, zero=torch.zeros(3)))
    module, entry = run(relu_pass(lambda x: torch.maximum(x, model.zero)), model, torch.randn(3))
    assert (entry.effect_times, len(list(module.buffers()))) == (1, 1)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: (x.T.contiguous(), x.T.contiguous()),
        lambda self, x: (x.T.reshape(-1).reshape(4, 3), x),
    ],
)
def test_a_returned_copy_that_could_have_been_a_view_stays_a_copy(forward):
    x = torch.randn(3, 4)
    first, second = fxfusion.optimize(Fn(forward), x)(x)
    assert first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr()
