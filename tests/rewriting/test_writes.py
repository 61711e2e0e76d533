"""Patterns and replacements that write. tests/fuzz/test_writes.py mixes them at random."""

import io

import kernels_with_writes as kernels
import pytest
import torch
from helpers import Fn, ops, weight
from kernels_with_writes import accumulate, double, double_relu
from torch.testing import assert_close

import fxfusion
from fxfusion import REG_DECOMPOSE_PASS, REG_FUSION_PASS, DecomposePass, PatternFusionPass, pattern
from fxfusion.ir.overlap import overlap
from fxfusion.testing import assert_fires, assert_refused


def registered(cls):
    return REG_FUSION_PASS(default=False)(cls)


def fusion(unfused, fused):
    def replacement(self, match):
        return fused(*match.inputs)

    body = {"patterns": lambda self: [unfused], "replacement": replacement}
    return registered(type("Fuse", (PatternFusionPass,), body))


def matrices(count):
    return tuple(torch.randn(4, 4) for _ in range(count))


def add_norm_quantize(m, x, total):
    x, out = x.cos(), torch.empty_like(x)
    accumulate(x, total)
    double(out, x)
    return out + total


def store_part(m, cache, x):
    cache[1:] = x[1:].cos()
    return cache.sum(0)


def inside_inductor(hook):
    def prepare(model, inputs, fuse):
        from fuzz.test_writes import inside_inductor

        return inside_inductor(model, [fuse], hook == "post")[0]

    return prepare


ENTRIES = {
    "optimize": lambda model, inputs, fuse: fxfusion.optimize(model, inputs, switches={fuse.__name__: "on"}),
    "accelerate": lambda model, inputs, fuse: fxfusion.accelerate(model, passes=[fuse]),
    "backend": lambda model, inputs, fuse: torch.compile(
        model, backend="fxfusion", options={"passes": [fuse]}
    ),
    "pre-grad": inside_inductor("pre"),
    "post-grad": inside_inductor("post"),
}


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(
    ("forward", "fuse", "kernel"),
    [
        (add_norm_quantize, kernels.AccumulateDouble, "accumulate_double"),
        (store_part, kernels.StoreCos, "store_cos"),
    ],
)
def test_one_pattern_over_writes_fires_through_every_entry_point(entry, forward, fuse, kernel):
    model = Fn(forward)
    fast = ENTRIES[entry](model, matrices(2), registered(fuse))
    with torch.no_grad():
        for _ in range(3):
            theirs = matrices(2)
            ours, expected = [x.clone() for x in theirs], model(*theirs)
            kernels.calls.clear()
            assert_close((fast(*ours), ours), (expected, theirs))
    assert kernels.calls == [kernel]


def test_a_dropped_write_is_refused_with_the_tensor_and_the_remedy():
    fuse = registered(kernels.AccumulateDouble)

    def to_an_input(m, out, x, total):
        accumulate(x, total)
        double(out, x)
        return out + 1

    def read_later(m, out, x, total):
        return to_an_input(m, out, x := x.cos(), total) + x

    def read_through_a_view(m, out, x, total):
        view = (x := x.cos()).t()
        return to_an_input(m, out, x, total) + view

    for forward, reason in [
        (to_an_input, "`x`, which outlives the call"),
        (read_later, "`cos`, which `add_1` reads"),
        (read_through_a_view, "`cos`, which `add_1` reads"),
    ]:
        assert_refused(fuse, Fn(forward), matrices(3), f"{reason}.* write to that tensor there too")


def test_an_in_place_kernel_takes_dead_operands_and_no_others():
    def dead(m, x, y):
        return (total := x.cos() + y.cos()).sin() * total

    def alive(m, x, y):
        return (total := (kept := x.cos()) + y.cos()).sin() * total + kept

    in_place, on_clones = registered(kernels.InPlace), registered(kernels.OnClones)
    for fuse in (in_place, on_clones):
        assert "clone" not in ops(assert_fires(fuse, Fn(dead), matrices(2)).module)
    assert_refused(
        in_place, Fn(alive), matrices(2), "mutate `cos`, which `add_1` reads afterwards; give it a clone"
    )
    assert ops(assert_fires(on_clones, Fn(alive), matrices(2)).module)["clone"] == 1
    trained = Fn(lambda m, x, y: dead(m, x @ m.w, y), w=weight(4, 4)).train()
    assert_refused(in_place, trained, matrices(2), "which a backward may need")


def test_a_result_with_a_kernel_that_hides_its_write_from_autograd_refuses_gradients():
    model = Fn(lambda m, x, y: (total := x.cos() + y.cos()).sin() * total)
    fast = fxfusion.optimize(model, matrices(2), passes=[registered(kernels.InPlace)])
    with pytest.raises(fxfusion.InputError, match="gradient"):
        fast(*(x.requires_grad_() for x in matrices(2)))


def test_a_write_that_moves_past_another_input_checks_that_the_two_lie_apart(tmp_path):
    def store(keys, values, slots, k, v):
        keys[slots] = k
        values[slots] = v

    def backwards(keys, values, slots, k, v):
        store(values, keys, slots, v, k)

    def forward(m, keys, values, slots, x):
        keys[slots] = x.sin()
        values[slots] = x.cos()
        return x + 1

    model, fuse, rest = Fn(forward), fusion(store, backwards), (torch.tensor([2, 0]), torch.randn(2, 4))
    fast = assert_fires(fuse, model, (*matrices(2), *rest)).module
    torch.save(fast, saved := io.BytesIO())
    for module in (fast, torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        both = torch.zeros(2, 4, 4)
        module(*both, *rest)
        assert_close(both[:, [2, 0]], torch.stack([rest[1].sin(), rest[1].cos()]))
        with pytest.raises(fxfusion.InputError, match="keys and values share memory"):
            module(both[0], both[0], *rest)
    assert_refused(fuse, model, (both[0], both[0], *rest), "may share memory")


def test_overlap_agrees_with_the_elements():
    whole, generator = torch.arange(240).view(4, 6, 10), torch.Generator().manual_seed(0)

    def view():
        cuts = [sorted(torch.randint(size + 1, (2,), generator=generator).tolist()) for size in whole.shape]
        return whole[tuple(slice(start, end + 1) for start, end in cuts)]

    for one, other in ((view(), view()) for _ in range(500)):
        assert overlap(one, other) or not torch.isin(one.flatten(), other.flatten()).any()
    assert not overlap(whole[:, :3], whole[:, 3:]) and not overlap(whole[..., 0], whole[..., 1])


def test_a_pattern_s_order_of_a_write_and_a_view_must_be_the_model_s():
    def unfused(out, x):
        view = out.t()
        double(out, x)
        return view.sin()

    def reads_first(m, out, x):
        result = out.t().sin()
        double(out, x)
        return result

    def fused(out, x):
        out.copy_(x + x)
        return out.t().sin()

    fuse = fusion(unfused, fused)
    assert_fires(fuse, Fn(lambda m, out, x: unfused(out, x)), matrices(2))
    assert_fires(fuse, Fn(reads_first), matrices(2), times=0)
    assert "expected `writing::double` (double) before `sin`" in str(
        fxfusion.explain(fuse, Fn(reads_first), matrices(2))
    )


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.view(16)])
@pytest.mark.parametrize("make", [torch.empty, torch.zeros])
def test_a_buffer_that_a_replacement_makes_is_new_for_each_call(make, view):
    def fused(x):
        double_relu(view(out := make(4, 4)), view(x))
        return out

    fast = assert_fires(
        fusion(lambda x: (x * 2).relu(), fused), Fn(lambda m, x: (x * 2).relu()), matrices(1)
    ).module
    x, y = matrices(2)
    assert_close([fast(x), fast(y)], [(x * 2).relu(), (y * 2).relu()])
    assert bool(fast.state_dict()) == (make is torch.zeros)


@pytest.mark.parametrize("verify", [None, True])
def test_a_wrong_write_is_caught_although_no_result_shows_it(verify):
    def forward(m, cache, x):
        double(cache, x)
        return x + 1

    fuse = fusion(lambda out, x: double(out, x), lambda out, x: double_relu(out, x))
    with pytest.raises(fxfusion.PassError, match=r"Fuse at node double.*`cache` differs") as failure:
        fxfusion.optimize(Fn(forward), inputs := matrices(2), passes=[fuse], verify=verify)
    assert not torch.equal(inputs[0], inputs[1] * 2)
    with pytest.raises(AssertionError, match="largest error"):
        exec(failure.value.reproducer, {})


@pytest.mark.parametrize("writes", [False, True])
def test_a_kernel_that_writes_can_be_decomposed(writes):
    @REG_DECOMPOSE_PASS([double])
    class ByHand(DecomposePass):
        def replacement(self, node):
            if not writes:
                return node["x"] * 2
            node["out"].copy_(node["x"] * 2)

    def forward(m, x):
        double(out := torch.empty_like(x), x)
        return out.sin()

    assert "writing::double" not in ops(assert_fires(ByHand, Fn(forward), matrices(1)).module)


def test_a_pure_pattern_leaves_a_visible_write_alone():
    @REG_FUSION_PASS()
    class Swap(PatternFusionPass):
        @pattern
        def add(self, x, y):
            return x + y

        def replacement(self, match):
            return match["y"] + match["x"]

    assert_refused(Swap, Fn(lambda m, x, y: x.add_(y) * 2), matrices(2), "in-place mutation of `x`")
