"""The typed form: that it mirrors the kernels' header, renders as it reads, and reports what it cannot join."""

import dataclasses
import math
import re

import pytest
import torch
from helpers import Fn
from making import make_pass
from torch import nn

import fxfusion
from fxfusion.targets.codegen.ir import jobs
from fxfusion.targets.codegen.ir.expressions import A, B, C, Op, Variable, Whole, literal, substituted
from fxfusion.targets.codegen.render.expressions import expression
from fxfusion.targets.codegen.runtime.compiler import KERNELS

HEADER = re.sub(r"//.*", "", (KERNELS / "jobs.h").read_text())
STRUCTS = {name: body for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", HEADER, re.DOTALL)}


@pytest.mark.parametrize("name", STRUCTS)
def test_a_job_has_the_fields_of_its_struct(name):
    declared = re.findall(r"(\w+)(?:\[\d+\])?\s*[,;]", STRUCTS[name])
    own = [field.name for field in dataclasses.fields(getattr(jobs, name))]
    assert own == [field for field in declared if field != "operands"]  # an epilogue brings its own


def test_the_formats_are_those_of_the_header():
    declared = re.search(r"typedef enum \{([^}]*)\} Format;", HEADER)[1]
    assert [each.name for each in jobs.Format] == re.findall(r"\w+", declared)


@pytest.mark.parametrize(
    ("formula", "text"),
    [
        (A - (B - C), "a - (b - c)"),
        (A - B - C, "a - b - c"),
        (A * B * (A * B), "a * b * (a * b)"),
        ((A + B) / -C, "(a + b) / -c"),
        (Op.NEGATE(-A) - -1, "-(-a) - (-1)"),
        ((A < B) & C | A, "((a < b) & c) | a"),
        (Op.SELECT(Op.SELECT(A, B, C), 1, 0) + 1, "((a ? b : c) ? 1 : 0) + 1"),
    ],
)
def test_an_expression_keeps_its_order(formula, text):
    variables = [Variable(name, torch.float32, Whole(0)) for name in "abc"]
    assert expression(substituted(formula, variables)) == text


def test_literals_are_equal_only_if_their_bits_are():
    zero, negative, nan, other_nan = (literal(x, torch.float32) for x in (0.0, -0.0, math.nan, float("nan")))
    assert zero != negative and nan == other_nan and zero != literal(0, torch.int64)


@pytest.mark.parametrize(("second", "is_apart"), [(torch.tanh, False), (lambda y: y.softmax(0), True)])
def test_a_group_is_one_step_or_is_reported(second, is_apart):
    group = make_pass(
        lambda self, x, w, b: second(nn.functional.linear(x, w, b)), lambda self, match: match.fuse()
    )
    model = Fn(lambda m, x: second(m.layer(x)), layer=nn.Linear(8, 8))
    notes = fxfusion.optimize(model, torch.randn(4, 8), target="codegen").report.notes
    said = (
        f"{group.__name__} fused 1 of its matches that take several steps, such as linear and then softmax."
    )
    assert notes == [said] * is_apart
