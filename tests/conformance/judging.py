"""Builds many cases as one model, for each target, and compares each with eager."""

from collections import defaultdict
from dataclasses import replace

import torch
from torch import fx

import fxfusion
from fxfusion.errors import first_line
from fxfusion.ir.literals import leaves
from fxfusion.support.comparison import difference
from fxfusion.support.torch_internals import pytree
from tests.strict_codegen import are_ordinary, as_if_large, reruns

from . import values
from .subjects import OWN_VALUES, Subject, Untraceable, arguments, export, seeded
from .tally import AGREED, FAILED, IN_TORCH, REFUSED, UNSTABLE, Tally

_LOST_NAN = "it gives a number where eager gives NaN"


class Unbuilt(Exception):
    """An engine failed on calls that it said it supports. They would stay in torch, and agree."""


def judge(cases, targets):
    tally, subjects = Tally(), []
    for case in cases:
        try:
            subjects.append(Subject(case))
        except Exception:
            tally.without_answer += 1
    together = [subject for subject in subjects if not subject.goes_alone]
    for batch in (together, *([subject] for subject in subjects if subject.goes_alone)):
        with as_if_large():
            _judge(batch, targets, tally)
    return tally


def _judge(subjects, targets, tally):
    """One export serves all targets. What does not simply agree is built alone, from the module, as by a user."""
    if len(subjects) <= 1:
        for subject in subjects:
            _judge_alone(subject, targets, tally)
        return
    try:
        program = export(subjects)
    except Untraceable as error:
        (places,) = error.args
        _judge([subject for place, subject in enumerate(subjects) if place not in places], targets, tally)
        for place in places:
            _judge_alone(subjects[place], targets, tally)
        return
    except Exception:
        _split(subjects, targets, tally)
        return
    unbuilt, verdicts_by_code = [], {}
    for target in targets:
        try:
            module = _build(target, tally, program)
        except Exception:
            unbuilt.append(target)
            continue
        losing_nan = []
        # Modules that no pass has changed are the same module.
        is_plain = not any("origin" in node.meta for node in module.graph.nodes)
        code = module.code if is_plain else target
        if code not in verdicts_by_code:
            verdicts_by_code[code] = _call(module, subjects)
        for subject, verdicts, nodes in zip(subjects, verdicts_by_code[code], _nodes(module, subjects)):
            if any(outcome == FAILED for outcome, _ in verdicts.values()):
                _judge_alone(subject, [target], tally)
            else:
                losing_nan += _count(subject, target, verdicts, nodes, tally)
        _judge(losing_nan, [target], tally)
    if unbuilt:
        _split(subjects, unbuilt, tally)


def _split(subjects, targets, tally):
    by_op = defaultdict(list)
    for subject in subjects:
        by_op[subject.case.op].append(subject)
    # Where one sample of an op cannot be captured, most cannot.
    for part in by_op.values() if len(by_op) > 1 else ([subject] for subject in subjects):
        _judge(part, targets, tally)


def _judge_alone(subject, targets, tally):
    for name in values.SIZES if subject.case.dynamic and subject.is_dense else ():
        subject.offer(name, values.with_every_size(subject.inputs, name))
    for place, target in enumerate(targets):
        try:
            module = _build(target, tally, *arguments([subject]))
        except fxfusion.CaptureError:  # which comes before any target
            tally.samples.update((other, REFUSED) for other in targets[place:])
            return
        except (fxfusion.PassError, Unbuilt) as error:
            tally.fail(target, subject.case, first_line(error))
        except fxfusion.FxFusionError:
            tally.samples[target, REFUSED] += 1
        except Exception as error:
            tally.fail(target, subject.case, _raw(error))
        else:
            (verdicts,), (nodes,) = _call(module, [subject]), _nodes(module, [subject])
            _judge(_count(subject, target, verdicts, nodes, tally), [target], tally)


def _raw(error):
    return f"a raw {type(error).__name__}: {first_line(error)[:300]}"


def _build(target, tally, *model_and_inputs):
    result = fxfusion.PassRunner(target=target).run(*model_and_inputs)
    for name, entry in result.report.items():
        if name.startswith("engine."):
            for rejection in entry.rejections:
                if ".compile " in rejection.reason:
                    raise Unbuilt(rejection.reason)
            tally.overloads[target] |= {str(step.target) for each in entry.rewrites for step in each.before}
    return result.module


def _call(module, subjects):
    """For each subject, the outcome and the details of each of its trials."""
    verdicts = {subject: {} for subject in subjects}

    def attempt(name, varied):
        inputs = [subject.trials[name if subject in varied else OWN_VALUES][0] for subject in subjects]
        try:
            with reruns() as given_up:
                results, after = seeded(module, inputs)
        except Exception as error:
            # One that only wraps a kernel's error is no refusal, since eager has an answer.
            is_clear = isinstance(error, fxfusion.FxFusionError) and error.__cause__ is None
            for subject in varied:
                if len(varied) > 1:
                    attempt(name, [subject])
                elif is_clear and (name != OWN_VALUES or len(subjects) == 1):
                    verdicts[subject][name] = REFUSED, None
                else:
                    verdicts[subject][name] = FAILED, _raw(error)
            return
        if given_up and len(varied) > 1:  # which would hide what the kernels do for the others
            attempt(name, varied[::2])
            attempt(name, varied[1::2])
            return
        for subject, actual in zip(subjects, zip(results, after)):
            if subject in varied:
                verdicts[subject][name] = _verdict(subject, name, actual)
                if given_up and verdicts[subject][name][0] != FAILED:
                    is_due = not any(map(are_ordinary, given_up))
                    is_due &= name != OWN_VALUES or len(subjects) == 1
                    verdicts[subject][name] = (IN_TORCH, None) if is_due else (FAILED, "a region gave up")

    for name in dict.fromkeys(name for subject in subjects for name in subject.trials):
        attempt(name, [subject for subject in subjects if name in subject.trials])
    return verdicts.values()


def _verdict(subject, name, actual):
    expected = subject.trials[name][1]
    pairs = zip(leaves(expected), leaves(actual))
    if problem := difference(expected, actual):
        return (UNSTABLE, None) if subject.is_unstable(name) else (FAILED, problem)
    if subject.case.is_held_near and (problem := subject.too_far_from_float32(name, actual)):
        return FAILED, problem
    floats = [
        (x, y) for x, y in pairs if torch.is_tensor(x) and x.is_floating_point() and x.layout == torch.strided
    ]
    return AGREED, _LOST_NAN if any((x.isnan() & ~y.isnan()).any() for x, y in floats) else None


def _nodes(module, subjects):
    """For each subject, the nodes that compute its results, back as far as a region."""
    outputs = iter(pytree.tree_leaves(module.graph.output_node().args))
    for subject in subjects:
        own = [next(outputs, None) for _ in pytree.tree_leaves(subject.trials[OWN_VALUES][1][0])]
        pending, found = [node for node in own if isinstance(node, fx.Node)], set()
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += node.all_input_nodes if node.op != "call_module" else []
        yield found


def _count(subject, target, verdicts, nodes, tally):
    """Gives the subjects to try next: a NaN may turn into a number, but not where the model looks for it."""
    case = subject.given
    tally.calls.update((target, outcome) for outcome, _ in verdicts.values())
    if problems := [
        f"on {name}: {detail}" for name, (outcome, detail) in verdicts.items() if outcome == FAILED
    ]:
        tally.fail(target, case, "; ".join(problems[:2]))
        return []
    outcome = verdicts[OWN_VALUES][0]
    tally.samples[target, AGREED if outcome == IN_TORCH else outcome] += 1
    if any(node.op == "call_module" for node in nodes):
        tally.in_engine[target][case.op] += 1
    if any("origin" in node.meta for node in nodes):
        tally.rewritten.add(case.op)
    loses_nan = any(detail == _LOST_NAN for _, detail in verdicts.values())
    return [Subject(replace(case, watched=True))] if loses_nan and not case.watched else []
