"""Passes and runs in one line."""

import itertools

import torch

import fxfusion

_numbers = itertools.count()


def make_pass(
    matching, replacing=None, stage=fxfusion.CustomPassStage.AFTER_INFER_SHAPE, tolerance=None, **members
):
    """Without ``replacing``, the pass refuses every match, which the report still counts."""
    replacement = replacing or (lambda self, match: fxfusion.Reject("only looking"))
    members |= {"matching": fxfusion.pattern(matching), "replacement": replacement}
    cls = type(f"Pass{next(_numbers)}", (fxfusion.PatternFusionPass,), members)
    return fxfusion.REG_FUSION_PASS(stage=stage, tolerance=tolerance)(cls)


def run(cls, model, *inputs, **keywords):
    """The built module, which has been checked against the model, and the pass's entry in the report."""
    result = fxfusion.PassRunner(passes=[cls]).run(model, inputs, **keywords)
    answers = [module(*(x.clone() for x in inputs)) for module in (result.module, model)]
    torch.testing.assert_close(*answers)
    return result.module, result.report[cls.__name__]


def reasons(entry):
    return " | ".join(rejection.reason for rejection in entry.rejections)
