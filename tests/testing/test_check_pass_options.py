import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, weight
from torch import nn

from fxfusion import (
    REG_DECOMPOSE_PASS,
    REG_FUSION_PASS,
    SKIP,
    ConfigError,
    DecomposePass,
    InputError,
    PatternFusionPass,
    Reject,
)
from fxfusion.testing import assert_fires, check_pass


def swap(op, make, requires=lambda node: True):
    @REG_DECOMPOSE_PASS([op], name="Swap", default=False)
    class Swap(DecomposePass):
        def meet_requirements(self, node):
            return requires(node) or Reject("not this one")

        def replacement(self, node):
            return make(node)

    return Swap


def floating(node):
    return node["input"].is_floating_point()


@torch.library.custom_op("options::segment_peaks", mutates_args=())
def segment_peaks(x: torch.Tensor, gain: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    if x.ndim != 3 or ends.tolist() != [2, 4, 6] or (gain < 0).any():
        raise ValueError("not such operands")
    return x.unflatten(1, (3, 2)).amax(2) * gain


segment_peaks.register_fake(lambda x, gain, ends: x.new_empty(len(x), 3, x.shape[2]))


def example():
    def forward(self, x):
        return segment_peaks(x.sigmoid(), self.gain, self.ends) + 1

    return Fn(forward, gain=nn.Parameter(torch.rand(5)), ends=torch.tensor([2, 4, 6])), torch.randn(2, 6, 5)


def test_sites_are_taken_from_examples():
    right = swap(segment_peaks, lambda n: (n["x"] * n["gain"]).unflatten(1, (3, 2)).amax(2))
    with pytest.raises(AssertionError, match=r"never fired.*examples=\(model, example_inputs\)"):
        check_pass(right, cases=1)
    model, x = example()
    before = model.gain.clone(), x.clone(), torch.get_rng_state()
    assert check_pass(right, examples=(model, x), cases=12) == 24
    torch.testing.assert_close((model.gain, x, torch.get_rng_state()), before, rtol=0, atol=0)
    program, idle = torch.export.export(model, (x,)), (nn.ReLU(), x)
    assert check_pass(right, examples=[idle, (model, (x,)), (program, x)], cases=2) == 8


def test_a_site_gets_values_that_its_model_never_gives_it():
    wrong = swap(segment_peaks, lambda n: n["x"].abs().unflatten(1, (3, 2)).amax(2) * n["gain"])
    with pytest.raises(
        AssertionError, match=r"(?s)Swap is wrong.*the site made of segment_peaks.*float32\[2, 6, 5\]"
    ):
        check_pass(wrong, examples=example())


def test_a_pass_that_looks_round_its_site_is_tried_in_the_model():
    def after_exp(node):
        return node["input"].op == "exp"

    model = Fn(lambda s, x: x.exp().clamp(min=1e-3)), torch.rand(4)
    with pytest.raises(
        AssertionError, match=r"(?s)Swap is wrong.*the model of example 0.*input\[0\] is float32"
    ):
        check_pass(swap("clamp", lambda n: n["input"].clamp(max=1e6), after_exp), examples=model, cases=9)
    assert (
        check_pass(
            swap("clamp", lambda n: n["input"].abs().clamp(min=1e-3), after_exp), examples=model, cases=9
        )
        == 9
    )


def test_examples_without_a_site_check_nothing():
    with pytest.raises(
        AssertionError, match=r"(?s)never fired on the examples.*refused at relu: not this one"
    ):
        check_pass(swap("relu", None, lambda node: False), examples=(nn.ReLU(), torch.randn(3)))


WRONG_GRADIENTS = {
    "detached": ("silu", lambda n: n["input"] * n["input"].sigmoid().detach()),
    "NaN at zero": ("abs", lambda n: n["input"].double().square().sqrt().to(n["input"].dtype)),
}


@pytest.mark.parametrize("case", WRONG_GRADIENTS)
def test_wrong_gradients_are_found(case):
    rule = swap(*WRONG_GRADIENTS[case], floating)
    assert check_pass(rule, cases=10)
    with pytest.raises(AssertionError, match="the gradient of input"):
        check_pass(rule, gradients=True)


def test_any_slope_is_right_at_a_kink():
    assert check_pass(swap("relu", lambda n: n["input"].clamp(min=0), floating), gradients=True, cases=40)


def test_gradients_reach_the_weights_of_an_example():
    pair = Fn(lambda s, x: F.linear(x, s.w), w=weight(3, 4)), torch.randn(2, 4)
    assert check_pass(
        swap("linear", lambda n: n["input"] @ n["weight"].t()), examples=pair, gradients=True, cases=5
    )
    with pytest.raises(AssertionError, match="the gradient of"):
        check_pass(
            swap("linear", lambda n: n["input"] @ n["weight"].t().detach()), examples=pair, gradients=True
        )


def test_gradients_that_were_never_compared_are_no_success():
    rule = swap("neg", lambda n: 0 - n["input"], lambda node: not floating(node))
    with pytest.raises(AssertionError, match="none was compared"):
        check_pass(rule, examples=(Fn(lambda s, x: -x), torch.arange(4)), gradients=True, cases=3)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"examples": nn.ReLU()}, "examples must be a pair"),
        ({"examples": []}, "examples must be a pair"),
        ({"examples": [nn.ReLU(), nn.ReLU()]}, "inputs of example 0"),
        ({"examples": (torch.relu, torch.ones(1))}, "examples must be a pair"),
        ({"examples": (nn.ReLU(), {"input": torch.ones(1)})}, "inputs of example 0"),
        ({"examples": (nn.ReLU(), torch.ones(1, device="meta"))}, "real tensor"),
        ({"gradients": "yes"}, "True or False"),
        ({"gradients": True, "freeze": True}, "not frozen"),
        ({"gradient": True}, "Did you mean 'gradients'"),
        ({"patterns": torch.relu}, "list of functions"),
        ({"seed": 0.5}, "seed must be"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(ConfigError, match=message):
        check_pass("builtin.SiLU", **keywords)


def test_an_example_that_does_not_run_is_named():
    with pytest.raises(InputError, match="The model of example 0 fails on its inputs"):
        check_pass("builtin.SiLU", examples=(nn.Linear(2, 2), torch.ones(3)))


def test_whole_numbers_may_be_off_by_the_declared_steps():
    def off_by_one(steps):
        @REG_DECOMPOSE_PASS(["argmax"], name="Swap", default=False, steps=steps)
        class Swap(DecomposePass):
            def replacement(self, node):
                return node.with_args() + 1

        return Swap

    model, x = Fn(lambda self, x: x.argmax(-1)), torch.randn(3, 5)
    assert check_pass(off_by_one(1), cases=3)
    assert_fires(off_by_one(1), model, x)
    with pytest.raises(AssertionError, match="elements differ"):
        check_pass(off_by_one(0), cases=3)
    with pytest.raises(AssertionError, match="elements differ"):
        assert_fires(off_by_one(0), model, x)


def test_a_pass_may_change_values_without_bound():
    @REG_DECOMPOSE_PASS(["sin"], default=False, tolerance=math.inf)
    class Cosine(DecomposePass):
        def replacement(self, node):
            return node["input"].cos()

    assert check_pass(Cosine, cases=10, gradients=True)
    assert_fires(Cosine, Fn(lambda self, x: x.sin()), torch.zeros(3), gradients=True)


def test_the_callers_generator_is_neither_seeded_nor_wound_back():
    drawn = []
    right = swap("relu", lambda n: n["input"].clamp(min=0), lambda n: not drawn.append(draw_elsewhere()))

    def draw_elsewhere():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: torch.rand(()).item()).result()

    torch.manual_seed(5)
    check_pass(right, patterns=[lambda x: F.dropout(x.float()).relu()], cases=3)
    drawn.append(torch.rand(()).item())
    torch.manual_seed(5)
    assert drawn == [torch.rand(()).item() for _ in drawn]


def test_results_may_be_8_bit_floats():
    def quantized(x):
        return (x * 2).to(torch.float8_e4m3fn)

    @REG_FUSION_PASS(default=False)
    class Quantize(PatternFusionPass):
        def patterns(self):
            return [quantized]

        def replacement(self, match):
            return (
                (match["x"] + match["x"]).to(torch.float8_e4m3fn) if match["x"].is_floating_point() else SKIP
            )

    assert check_pass(Quantize, cases=2)
    assert check_pass(Quantize, examples=(Fn(lambda self, x: quantized(x)), torch.randn(3)), cases=2)
