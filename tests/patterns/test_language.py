import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, weight
from helpers import ops as calls
from making import make_pass, reasons, run
from torch import Tensor, nn

import fxfusion
from fxfusion import (
    SKIP,
    ConfigError,
    Const,
    Each,
    PassError,
    Reject,
    call,
    capture,
    chain,
    may_outlive,
    maybe,
    one_of,
    only_if,
    ops,
)


def matches(matching, forward, *inputs, **parts):
    """What each match of the pattern binds, as it is tried."""
    seen = []

    def look(self, match):
        names = [*match.pattern.parameters, *match.pattern.captured]
        seen.append(
            {name: match[name] for name in names if name in match} | {"ops": [v.op for v in match.nodes]}
        )
        return match.fuse()

    run(make_pass(matching, look), Fn(forward, **parts), *(inputs or [torch.randn(4, 4)]))
    return seen


def test_open_tensors_join_the_boundary_after_the_parameters():
    seen = []
    looking = make_pass(
        lambda self, x: call("linear", x), lambda self, m: seen.extend(m.inputs) or Reject("seen")
    )
    run(looking, nn.Linear(3, 3).eval(), torch.randn(2, 3))
    assert [value.name for value in seen] == ["input_1", "weight", "bias"]


def test_a_call_takes_one_of_several_ops_and_a_synonym_keeps_its_meaning():
    def forward(m, x):
        return F.relu6(x), F.hardtanh(x), x.sin(), x.cos()

    found = matches(lambda self, x: call(["relu6", torch.sin], x), forward)
    assert sorted(each["ops"] for each in found) == [["hardtanh"], ["sin"]]


def test_one_number_stands_for_every_axis():
    def forward(m, x):
        return [F.conv2d(x, m.w, stride=stride) for stride in (1, 2, (2, 1))]

    found = matches(
        lambda self, x: call(ops.CONV, x, stride=2), forward, torch.randn(1, 2, 6, 6), w=weight(2, 2, 1, 1)
    )
    assert len(found) == 1


def test_a_call_to_a_commutative_op_finds_its_operand_on_either_side():
    found = matches(lambda self, x: call(ops.POINTWISE, x.exp()), lambda m, x: (x * x.exp(), x - x.exp()))
    assert [each["ops"] for each in found] == [["exp", "mul"]]


def test_a_call_with_several_results_can_be_indexed():
    found = matches(lambda self, x: call(ops.SPLIT, x)[1].exp(), lambda m, x: x.unbind()[1].exp())
    assert [each["ops"] for each in found] == [["unbind", "getitem", "exp"]]
    found = matches(lambda self, x: call("max", x, dim=1)[0].exp(), lambda m, x: x.max(1).values.exp())
    assert [each["ops"] for each in found] == [["max", "getitem", "exp"]]


def test_what_an_arm_that_was_not_taken_names_is_absent():
    def matching(self, x, scale: float):
        y = capture("exp", x.exp())
        return one_of(capture("scaled", y * scale), capture("before", y).neg()).sin()

    scaled, negated = matches(matching, lambda m, x: ((x.exp() * 3).sin(), (-x.exp()).sin()))[::-1]
    assert scaled.keys() == {"x", "scale", "exp", "scaled", "ops"}
    assert negated.keys() == {"x", "exp", "before", "ops"}


def test_reading_an_absent_name_says_that_its_arm_was_not_taken():
    reading = make_pass(lambda self, x, b: maybe(x.exp(), lambda y: y + b), lambda self, match: match["b"])
    with pytest.raises(PassError, match="did not take"):
        run(reading, Fn(lambda m, x: x.exp()), torch.randn(3))


def test_two_arms_may_use_one_name():
    def matching(self, x):
        return one_of(capture("wave", x.sin()), capture("wave", x.cos())).exp()

    found = matches(matching, lambda m, x: (x.sin().exp(), x.cos().exp()))
    assert {each["wave"].op for each in found} == {"sin", "cos"}


def test_the_longest_arm_wins_wherever_it_is_written():
    found = matches(lambda self, x: one_of(x, x.sin(), x.cos().sin()).exp(), lambda m, x: x.cos().sin().exp())
    assert [each["ops"] for each in found] == [["cos", "sin", "exp"]]


def test_a_short_match_downstream_leaves_a_longer_one_whole():
    def matching(self, x):
        return one_of(x.exp().neg(), x.cos().sin().exp())

    found = matches(matching, lambda m, x: x.cos().sin().exp().neg())
    assert [each["ops"] for each in found] == [["cos", "sin", "exp"]]


def test_an_optional_step_may_be_written_in_place():
    found = matches(lambda self, x: maybe(x.exp(), torch.relu_), lambda m, x: (x.exp().relu(), x.exp()))
    assert [each["ops"] for each in found] == [["exp", "relu"], ["exp"]]


def waves(value):
    return chain(value, lambda y: capture("wave", maybe(one_of(y.sin(), y.cos()), torch.neg)), at_least=1)


def test_forms_nest_in_a_helper_and_a_chain_captures_a_list():
    (found,) = matches(lambda self, x: waves(x.exp()), lambda m, x: x.exp().sin().neg().cos().sin())
    assert [value.op for value in found["wave"]] == ["neg", "cos", "sin"]


def test_a_chain_stops_at_its_most_and_shares_parameters_between_links():
    def matching(self, x, step: float):
        return chain(x, lambda y: y + step, at_least=2, at_most=3)

    found = matches(matching, lambda m, x: x + 1.0 + 1.0 + 2.0 + 2.0 + 2.0 + 2.0)
    assert [(each["step"], len(each["ops"])) for each in found] == [(2.0, 3), (1.0, 2)]


def test_sizes_in_a_chain_are_those_of_each_link():
    def matching(self, x):
        return chain(x, lambda y: y[: y.shape[0] // 2], at_least=2).exp()

    found = matches(matching, lambda m, x: (x[:8][:4][:2].exp(), x[:8][:3].exp()), torch.randn(16))
    assert [len(each["ops"]) for each in found] == [4]


def test_a_constant_parameter_takes_only_frozen_tensors():
    def matching(self, x, gain: Const):
        return x * gain

    (found,) = matches(matching, lambda m, x: (m.gain * x) * x, gain=weight(4))
    assert found["gain"].name == "gain"


def test_only_if_hides_a_match_or_refuses_it():
    def matching(self, x):
        return only_if(x.exp(), lambda y: y.ndim == 2 and (y.shape[0] > 1 or Reject("one row")))

    model = Fn(lambda m, x: (x.exp(), x[0].exp(), x[:1].exp()))
    _, entry = run(make_pass(matching, lambda self, match: match.fuse()), model, torch.randn(2, 2))
    assert (entry.match_times, entry.effect_times, reasons(entry)) == (2, 1, "one row")


def test_an_error_in_only_if_names_the_pass_and_the_node():
    failing = make_pass(lambda self, x: only_if(x.exp(), lambda y: 1 / 0))
    with pytest.raises(PassError, match=f"{failing.__name__} at node exp.*ZeroDivisionError"):
        run(failing, Fn(lambda m, x: x.exp()), torch.randn(2))


@pytest.mark.parametrize("hook", ["meet_requirements", "replacement"])
def test_skip_leaves_nothing_in_the_report(hook):
    cls = make_pass(lambda self, x: x.exp())
    setattr(cls, hook, lambda self, match: SKIP)
    _, entry = run(cls, Fn(lambda m, x: x.exp()), torch.randn(2))
    assert (entry.match_times, entry.rejections) == (0, [])


def test_a_pass_may_say_that_it_does_not_apply():
    cls = make_pass(lambda self, x: x.exp(), applies_to=lambda self, graph: Reject("not today"))
    _, entry = run(cls, Fn(lambda m, x: x.exp()), torch.randn(2))
    assert (entry.match_times, entry.skipped) == (0, "not today")


def double_negation():
    return make_pass(lambda self, x: (-may_outlive(-x)).exp(), lambda self, match: match["x"].exp())


@pytest.mark.parametrize("shared", [False, True])
def test_an_inner_value_outlives_the_match_only_if_it_is_read(shared):
    model = Fn(lambda m, x: ((-(y := -x)).exp(), y * 2 if shared else x * 2))
    module, entry = run(double_negation(), model, torch.randn(3))
    assert (entry.effect_times, calls(module)["neg"]) == (1, shared)


def test_a_replacement_does_not_read_past_a_write_behind_a_value_that_outlives():
    def forward(m, x):
        y = -x
        x.add_(1)
        return (-y).exp(), y * 2

    _, entry = run(double_negation(), Fn(forward), torch.randn(3))
    assert entry.effect_times == 0
    assert "mutation" in reasons(entry)


def test_siblings_can_be_grouped_and_their_captures_are_lists():
    def matching(self, x, w: Each[Const], b: Each[Const | None]):
        return capture("act", call(ops.ACTIVATION, F.linear(x, w, b)))

    def by_activation(self, siblings):
        return [[each for each in siblings if each["act"].op == op] for op in ("relu", "tanh")]

    def joined(self, match):
        assert match["b"] == [None, None]
        whole = match["act"][0].with_args(input=F.linear(match["x"], torch.cat(match["w"])))
        return whole.chunk(2, -1)

    def forward(m, x):
        return F.linear(x, m.a).relu(), F.linear(x, m.b).tanh(), F.linear(x, m.c).relu()

    model = Fn(forward, a=weight(2, 3), b=weight(2, 3), c=weight(2, 3))
    module, entry = run(make_pass(matching, joined, group_siblings=by_activation), model, torch.randn(5, 3))
    assert (calls(module)["linear"], reasons(entry)) == (2, "no sibling is enough like it to be merged with")


def test_a_sibling_that_is_computed_from_another_stays_out():
    def matching(self, x, w: Each[Tensor]):
        return F.linear(x, w)

    def forward(m, x):
        first = F.linear(x, m.a)
        return F.linear(x, first) + F.linear(x, m.b)

    joining = make_pass(matching, lambda self, m: F.linear(m["x"], torch.cat(m["w"])).chunk(len(m["w"]), -1))
    _, entry = run(joining, Fn(forward, a=weight(3, 3), b=weight(3, 3)), torch.randn(3, 3))
    assert entry.effect_times == 1
    assert "cycle" in reasons(entry)


def balanced_sum(items):
    half = len(items) // 2
    return balanced_sum(items[:half]) + balanced_sum(items[half:]) if half else items[0]


def test_the_ways_to_bind_at_one_node_have_a_bound_and_a_reason():
    names, asked = ", ".join(f"x{index}" for index in range(16)), []
    matching = eval(f"lambda self, {names}: balanced_sum([{names}])")
    refusing = make_pass(matching, meet_requirements=lambda self, match: asked.append(1))
    _, entry = run(refusing, Fn(lambda m, x: balanced_sum(x.unbind())), torch.randn(16, 2))
    assert len(asked) == 1024
    assert "gave up here after 1,024 ways to bind" in reasons(entry)


@pytest.mark.parametrize(
    ("matching", "message"),
    [
        (lambda self, x: call("conv2", x), "no op named 'conv2'.*conv2d"),
        (lambda self, x: call("conv2d", x, strides=2), "no argument 'strides'.*'stride'"),
        (lambda self, x: call("relu", x, x), "takes 2 operands"),
        (lambda self, x: call("add", x, input=x), r"takes 1 operands and then \(input\)"),
        (lambda self, x: call([], x), "needs an op"),
        (lambda self, x: one_of().exp(), "at least one arm"),
        (lambda self, x: one_of((x.exp(), x), (x, x.exp())), "another @pattern"),
        (lambda self, x: one_of(x, x), "no arm"),
        (lambda self, x: maybe(x, x.exp()), "a value and a function"),
        (lambda self, x: maybe(x, lambda y: None), "result of maybe's function"),
        (lambda self, x: chain(x, lambda y: y), "must apply an op"),
        (lambda self, x: chain(x, lambda y: x.exp()), "must apply an op"),
        (lambda self, x: chain(x, torch.exp, at_least=-1), "whole numbers"),
        (lambda self, x: only_if(x.exp(), True), "a function"),
        (lambda self, x: x.exp().with_args(input=x), "in a replacement"),
        (lambda self, x: fxfusion.keep(nn.ReLU())(x), "only in a replacement"),
    ],
)
def test_a_malformed_pattern_names_its_class(matching, message):
    cls = make_pass(matching)
    with pytest.raises(ConfigError, match=f"{cls.__name__}.*{message}"):
        run(cls, nn.ReLU(), torch.randn(2))


def test_a_word_of_the_language_is_no_use_in_a_replacement():
    with pytest.raises(PassError, match="only in a @pattern"):
        run(
            make_pass(lambda self, x: x.relu(), lambda self, m: call("relu", m["x"])),
            nn.ReLU(),
            torch.randn(2),
        )


@torch.library.custom_op("fxfusion_tests::squash", mutates_args=())
def squash(x: Tensor) -> Tensor:
    return x / (1 + x.abs())


squash.register_fake(torch.empty_like)


def test_a_custom_op_can_join_a_family(monkeypatch):
    monkeypatch.setattr(ops.ACTIVATION, "_names", dict(ops.ACTIVATION._names))
    either = ops.POINTWISE | ops.RESHAPE

    def found():
        return matches(lambda self, x: call(either, x), lambda m, x: squash(x))

    assert found() == []
    ops.declare(squash, ops.ACTIVATION)
    assert [each["ops"] for each in found()] == [["fxfusion_tests::squash"]]


def test_no_root_is_tried_in_a_graph_that_lacks_an_op_of_every_arm():
    tried = []

    def matching(self, x, y):
        return only_if(y, lambda y: not tried.append(y)) - chain(one_of(x.sin(), x.cos()), torch.exp)

    assert not matches(matching, lambda self, x: x - x.tan().exp())
    assert not tried
    assert len(matches(matching, lambda self, x: x - x.cos())) == 1


def test_a_chain_gets_past_an_operand_with_very_many_paths():
    def forward(self, x):
        a, b = x, x.cos()
        for _ in range(20):
            a, b = a + b, a * b
        return (a + x.sin()).relu()

    def matching(self, x):
        return chain(x.sin(), lambda y: call(["add", "mul"], y)).relu()

    seen = matches(matching, forward, torch.zeros(4))
    assert [match["ops"] for match in seen] == [["sin", "add", "relu"]]


def test_torch_code_is_matched_behind_any_number_of_idle_calls():
    def idle(x):
        for _ in range(1200):
            x = F.dropout(x, training=False)
        return x

    model = torch.fx.symbolic_trace(Fn(lambda m, x: idle(y := x.exp()) - idle(y)))
    _, entry = run(make_pass(lambda self, x: (y := x.exp()) - y), model, torch.randn(2))
    assert entry.match_times == 1
