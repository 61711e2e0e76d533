"""The work of compiling a region: little for a layer that repeats an earlier one, and shared among cores."""

import os
import re
from unittest import mock

import pytest
import torch
from helpers import Fn
from targets.codegen.together import Together, case, regions_of, steps_of
from torch import nn

import fxfusion
from fxfusion.runtime.forward_source import ForwardWriter
from fxfusion.targets.codegen import target
from fxfusion.targets.codegen.ir import memo, sizes
from fxfusion.targets.codegen.ir.jobs import Format
from fxfusion.targets.codegen.ir.sizes import counter, extreme, never_negative, symbol, unravel
from fxfusion.targets.codegen.render import units
from fxfusion.targets.codegen.render.step_table import step_table, varying
from fxfusion.targets.codegen.runtime.compiler import Compiler, system_compiler
from fxfusion.targets.codegen.schedule.weights import Constant, narrowest_exact


def stack(widths):
    """Each layer has a slice of the input to itself, as it has one of a cache."""

    def forward(m, x, cache):
        for place, layer in enumerate(m.layers):
            x = layer(nn.functional.scaled_dot_product_attention(x, cache[place], cache[place]))
        return x

    layers = nn.ModuleList(
        nn.Sequential(nn.LayerNorm(16), nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 16))
        for width in widths
    )
    model = Fn(forward, layers=layers)
    return Together({"stack": case(model, [2, 2, "n", 16], [len(widths), 2, 2, "m", 16])}, {"n": 5, "m": 7})


def functions_of(built):
    (region,) = regions_of(built.module)
    return re.findall(r"^(?:STEP|LOOP) \w+", region.code.source, re.MULTILINE)


def test_more_layers_bring_more_steps_and_no_more_functions():
    few, many = stack([24] * 3), stack([24] * 9)
    assert len(steps_of(many.module)) > 2 * len(steps_of(few.module))
    assert functions_of(many) == functions_of(few)
    many.assert_agrees({"n": 3, "m": 11})


def test_a_longer_stack_brings_no_more_code():
    def built(count):
        def forward(m, x, *others):
            stacked = torch.stack([x.sin(), *(each.T for each in others), (x > 0).long(), x])
            return stacked, stacked.cos() + stacked.sum(0)

        return Together({"stack": case(forward, ["n", 6], *[[6, "n"]] * count)}, {"n": 5})

    few, many = built(20), built(50)
    assert not many.left_to_torch and functions_of(many) == functions_of(few)
    assert max(map(len, regions_of(many.module)[0].code.source.split("\nLOOP ")[:-1])) < 2000
    for n in (1, 9, 700):
        many.assert_agrees({"n": n}, threads=(1, 3))


def test_layers_of_other_sizes_keep_them():
    stack([24, 40, 24, 7, 24]).assert_agrees({"n": 3, "m": 11})


def test_only_the_numbers_that_differ_are_in_the_table():
    def call(name, *numbers):
        return f"{name}({', '.join(map(varying, numbers))});"

    first, second, table = step_table([call("f", 1, 2, 2, 2), call("g", True), call("f", 1, -3, 2, -3)])
    assert "f(1, n[0], 2, n[0]);" in first and "g(1);" in second
    rows = ["{step0, (const long[]){2}},", "{step1, 0},", "{step0, (const long[]){-3}},", "{0, 0},"]
    assert table.splitlines()[1:-1] == rows


def test_more_layers_bring_little_more_arithmetic():
    def polynomials_made(layers):
        with (
            mock.patch.dict(memo._results, clear=True),
            mock.patch.object(sizes, "from_terms", wraps=sizes.from_terms) as made,
        ):
            stack([24] * layers)
        return made.call_count

    assert polynomials_made(9) < 1.5 * polynomials_made(3)


def test_sizes_that_are_spelt_alike_keep_their_own_bounds():
    short, long = counter("i0", 4), counter("i0", 9)
    assert short == long
    assert (short // 4, extreme(short + 1, highest=True), never_negative(3 - short)) == (0, 4, True)
    assert (extreme(long // 4, highest=True), never_negative(3 - long)) == (2, False)
    assert [sizes.example(symbol(0, n) * 2) for n in (3, 5)] == [6, 10]
    assert extreme(counter("j", 9, low=2), highest=False) == 2


@pytest.mark.parametrize("room", [2, memo.MAX_RESULTS])
def test_a_caller_may_change_its_result_and_the_memo_is_bounded(monkeypatch, room):
    monkeypatch.setattr(memo, "MAX_RESULTS", room)
    monkeypatch.setattr(memo, "_results", {})
    unravel(counter("j", 12), [3, 4]).clear()
    assert [extreme(each, highest=True) for each in unravel(counter("j", 12), [3, 4])[:1]] == [2]
    assert 0 < len(memo._results) <= room


def test_the_forward_of_a_region_is_written_only_if_torch_must_run_it():
    with mock.patch.object(ForwardWriter, "source", autospec=True, side_effect=ForwardWriter.source) as write:
        stack([24] * 3)
        for_three = write.call_count
        built = stack([24] * 9)
        assert write.call_count <= 2 * for_three
        (region,) = regions_of(built.module)
        (blueprint, weights), (inputs,) = region.parts(), built.example
        write.reset_mock()
        inputs = inputs[::-1]  # as the region first reads them
        forward = blueprint.module.forward
        for _ in range(2):
            torch.testing.assert_close(forward(*inputs, *weights)[0], built.module(built.example)[0])
        assert write.call_count == 1


@pytest.mark.parametrize(("cores", "least", "count"), [(1, 1, 1), (3, 1, 3), (3, 1 << 20, 1)])
def test_cores_share_a_source_that_is_long_enough(monkeypatch, tmp_path, cores, least, count):
    monkeypatch.setenv("FXFUSION_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FXFUSION_CFLAGS", "-Wall -Wextra -Werror")
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    monkeypatch.setattr(units, "LEAST_UNIT", least)
    cases = {n: case(lambda m, x: x.softmax(1).cumsum(0), [5, n]) for n in (9, 20, 33)}
    with mock.patch.object(Compiler, "_link", autospec=True, side_effect=Compiler._link) as link:
        Together(cases).assert_agrees()
    assert max(len(call.args[1]) for call in link.call_args_list) == count


@pytest.mark.parametrize("guesses_wrongly", [False, True])
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.layer(x),
        lambda m, x: m.layer(x) * m.layer.weight[:, 0],
        lambda m, x: (m.layer(x), x[:, None] * m.layer.weight),
        lambda m, x: (m.layer(x), x @ m.layer.weight.T, nn.functional.linear(m.layer.weight, x)),
        lambda m, x: m.layer(nn.functional.embedding((x > 1e9).long(), m.layer.weight)),
    ],
)
def test_a_weight_that_was_not_copied_before_it_was_packed_is_a_snapshot_too(
    monkeypatch, forward, guesses_wrongly
):
    if guesses_wrongly:
        monkeypatch.setattr(target, "is_packed", lambda plain, node: True)
    model, x = Fn(forward, layer=nn.Linear(8, 40)).eval(), torch.randn(5, 8)
    with torch.no_grad():
        module, expected = fxfusion.optimize(model, x), model(x)
        (region,) = regions_of(module)
        weights = region.weights()
        for parameter in model.parameters():
            parameter.zero_()
        torch.testing.assert_close((module(x), region.weights()), (expected, weights))


@pytest.mark.parametrize(("dtype", "input"), [(torch.bfloat16, torch.bfloat16), (torch.int8, torch.uint8)])
def test_a_weight_that_starts_in_the_middle_of_a_word_is_packed(dtype, input):
    weight = Constant(torch.arange(1 + 5 * 8).to(dtype)[1:].view(5, 8))
    weight.in_words(system_compiler().cpu, (0, 1), 8, input)
    assert torch.equal(weight.restore(), weight.plain)


def test_the_last_weight_has_its_say_in_a_narrower_format():
    weight = torch.randn(2, 700, 8).bfloat16().float()
    assert narrowest_exact(weight) is Format.BFLOAT16
    weight[-1, -1, -1] = 0.1
    assert narrowest_exact(weight) is Format.FLOAT32
