"""A requirement on a dynamic size gives a result that chooses at each call."""

import io

import kernels_with_writes as kernels
import pytest
import torch
from helpers import Fn
from torch.export import Dim
from torch.testing import assert_close

import fxfusion
import fxfusion.testing
from fxfusion import REG_FUSION_PASS, PatternFusionPass, pattern

ran = []


@torch.library.custom_op("ranges::gate", mutates_args=())
def gate(a: torch.Tensor, b: torch.Tensor, name: str) -> torch.Tensor:
    ran.append(name)
    return a.sigmoid() * b


gate.register_fake(lambda a, b, name: torch.empty_like(a))
MODEL = Fn(lambda m, a, b: (a.sigmoid() * b).cos())
DIMS = ({0: Dim("tokens")},) * 2


def ranged(name, holds, fused=gate):
    class Gate(PatternFusionPass):
        @pattern
        def gated(self, a, b):
            return a.sigmoid() * b

        def meet_requirements(self, match):
            return holds(match["a"].shape[0])

        def replacement(self, match):
            return fused(match["a"], match["b"], name)

    return REG_FUSION_PASS(name=name)(Gate)


def pair(tokens):
    return torch.randn(tokens, 4), torch.randn(tokens, 4)


def kernels_by_size(fast, sizes):
    found = []
    for inputs in map(pair, sizes):
        fast(*inputs)
        ran.clear()
        assert_close(fast(*inputs), MODEL(*inputs))
        found.append("".join(ran))
    return found


@pytest.mark.parametrize("example", [3, 40])
@pytest.mark.parametrize(
    "holds", [lambda n: n <= 8, lambda n: 4 < n < 20, lambda n: n in (2, 9), lambda n: n % 4 == 0 or n > 20]
)
def test_the_kernel_runs_for_just_the_sizes_that_meet_the_requirement(holds, example):
    fast, sizes = (
        fxfusion.optimize(MODEL, pair(example), None, DIMS, passes=[ranged("a", holds)]),
        range(1, 24),
    )
    assert kernels_by_size(fast, sizes) == ["a" * holds(size) for size in sizes]


def test_each_pass_gets_its_own_range_also_after_saving_and_optimising_again():
    ranged("a", lambda n: n <= 8), ranged("b", lambda n: n <= 16)
    fast = fxfusion.optimize(MODEL, pair(5), None, DIMS)
    torch.save(fast, saved := io.BytesIO())
    again = fxfusion.optimize(fast, pair(5), None, DIMS, passes=[])
    for module in (fast, torch.load(io.BytesIO(saved.getvalue()), weights_only=False), again):
        assert kernels_by_size(module, [8, 9, 16, 17]) == ["a", "b", "b", ""]


def test_a_portable_result_can_be_exported():
    fast = fxfusion.optimize(
        MODEL, pair(5), None, DIMS, passes=[ranged("a", lambda n: n <= 8)], target="portable"
    )
    program = torch.export.export(fast, pair(5), dynamic_shapes=DIMS)
    assert kernels_by_size(program.module(), [8, 9]) == ["a", ""]


@pytest.mark.usefixtures("fresh_dynamo")
def test_the_backend_chooses_in_one_graph():
    fast = torch.compile(
        MODEL, backend="fxfusion", dynamic=True, options={"passes": [ranged("a", lambda n: n <= 8)]}
    )
    fast(*pair(5))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert kernels_by_size(fast, [8, 9]) == ["a", ""]


@pytest.mark.parametrize("example", [5, 6])
def test_the_replacement_knows_the_requirement(example):
    def in_pairs(a, b, name):
        halves = [x.reshape(x.shape[0] // 2, 2, 4) for x in (a, b)]
        return gate(*halves, name).flatten(0, 1)

    fast = fxfusion.optimize(
        MODEL, pair(example), None, DIMS, passes=[ranged("a", lambda n: n % 2 == 0, in_pairs)]
    )
    assert kernels_by_size(fast, [2, 3, 10]) == ["a", "", "a"]


def test_what_the_model_has_checked_needs_no_choice():
    def forward(m, a, b):
        torch._check(a.shape[0] <= 8)
        return MODEL(a, b)

    dims = ({0: Dim.DYNAMIC},) * 2
    fast = fxfusion.optimize(Fn(forward), pair(5), None, dims, passes=[ranged("a", lambda n: n <= 8)])
    assert "choose" not in fast.code and kernels_by_size(fast, [8]) == ["a"]


@pytest.mark.parametrize("verify", [None, True])
def test_a_wrong_kernel_is_caught_although_the_example_does_not_reach_it(verify):
    wrong = ranged("a", lambda n: n <= 8, lambda a, b, name: gate(b, a, name))
    with pytest.raises(fxfusion.PassError, match="verify failed"):
        fxfusion.optimize(MODEL, pair(40), None, DIMS, passes=[wrong], verify=verify)


def test_both_branches_make_the_writes_and_have_gradients():
    @REG_FUSION_PASS(default=False)
    class Few(kernels.AccumulateDouble):
        def meet_requirements(self, match):
            return match["x"].shape[0] <= 8

    def forward(m, x, total):
        for _ in range(2):
            x, out = x.cos(), torch.empty_like(x)
            kernels.accumulate(x, total)
            kernels.double(out, x)
            x = out * total
        return x

    fast = fxfusion.optimize(Fn(forward), pair(5), None, DIMS, switches={"Few": "on"})
    for size, kernel in ((8, "accumulate_double"), (9, "accumulate")):
        theirs = pair(size)
        ours, expected = [x.clone() for x in theirs], forward(None, *theirs)
        kernels.calls.clear()
        assert_close((fast(*ours), ours), (expected, theirs))
        assert kernels.calls == [kernel] * 2
    plain = ranged("a", lambda n: n <= 8, lambda a, b, name: b / (1 + (-a).exp()))
    fxfusion.testing.assert_fires(plain, MODEL, pair(8), dynamic_shapes=DIMS, gradients=True)


def test_a_requirement_that_no_size_meets_is_a_refusal():
    never = ranged("a", lambda n: (n > 8 and n <= 8) or fxfusion.Reject("never"))
    fxfusion.testing.assert_refused(never, MODEL, pair(5), "never", dynamic_shapes=DIMS)
