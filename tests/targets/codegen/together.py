"""Many cases as one model, since each region costs a compilation."""

import copy
import re
from contextlib import nullcontext

import torch
from helpers import Fn, farther_than_eager
from strict_codegen import as_if_large, channels_last, reruns
from torch import nn

import fxfusion
from fxfusion.support.comparison import difference
from fxfusion.support.torch_internals import pytree
from fxfusion.targets.codegen.runtime.region import CodegenRegion


def regions_of(module):
    return [each for each in module.modules() if isinstance(each, CodegenRegion)]


def steps_of(module):
    """The name of each step, and the ops that it computes."""
    steps = (step for region in regions_of(module) for step in region.code.steps)
    return [(name, [op for op, _ in calls]) for name, calls in steps]


def kernels_of(module):
    return [name for name, _ in steps_of(module) if name not in ("loop", "transposition")]


def jobs_of(module):
    """As ``kernels_of``, with each of those that share a step."""
    names = []
    for source in (region.code.source for region in regions_of(module)):
        bodies = dict(re.findall(r"^STEP (\w+)(.*?)^}", source, re.DOTALL | re.MULTILINE))
        for step in re.findall(r"\{(step\d+),", source):
            names += re.findall(r"kernels\[(\w+)\]", bodies[step])
    return [name.lower() for name in names if name != "TRANSPOSITION"]


def case(function, *shapes, **parts):
    """A model, and the shape of each input or the input itself."""
    return function if isinstance(function, nn.Module) else Fn(function, **parts), shapes


class Many(nn.Module):
    def __init__(self, models):
        super().__init__()
        self.models = nn.ModuleList(models)
        self.eval()

    def forward(self, inputs):
        return [model(*own) for model, own in zip(self.models, inputs)]


class Together:
    """In a shape, a letter is a dynamic size."""

    def __init__(self, cases, sizes=None, off=(), planar=True, **settings):
        self.cases, self.model = cases, Many(model for model, _ in cases.values())
        self.example = self.inputs(sizes)
        dims = [[_dims(shape) for shape in shapes] for _, shapes in cases.values()]
        with as_if_large(), nullcontext() if planar else channels_last():
            switches = dict.fromkeys(["builtin.BatchLinears", *off], "off")  # that one would mix the cases
            runner = fxfusion.PassRunner(target="codegen", switches=switches, **settings)
            result = runner.run(self.model, (self.example,), dynamic_shapes=sizes and (dims,))
        self.module, self.report = result.module, result.report
        assert regions_of(self.module), self.left_to_torch

    @property
    def left_to_torch(self):
        reasons = (f"{each.node}: {each.reason}" for each in self.report["engine.codegen"].rejections)
        return [reason for reason in reasons if "is a constant" not in reason]

    def rewritten_by(self, name):
        """The names of the cases in which this pass fired."""
        paths = (
            path for each in self.report[name].rewrites for path, _ in each.meta["nn_module_stack"].values()
        )
        places = {int(path.split(".")[1]) for path in paths if path.startswith("models.")}
        return {case for place, case in enumerate(self.cases) if place in places}

    def inputs(self, sizes=None):
        return [
            [x if torch.is_tensor(x) else torch.randn([(sizes or {}).get(n, n) for n in x]) for x in shapes]
            for _, shapes in self.cases.values()
        ]

    def differences(self, inputs, results):
        with torch.no_grad():
            found = zip(self.cases, map(difference, self.model(inputs), results))
        return {name: problem for name, problem in found if problem}

    def assert_agrees(self, sizes=None, threads=(1, 2, 3)):
        self._assert_agrees_on(self.inputs(sizes) if sizes else self.example, threads)

    def _assert_agrees_on(self, inputs, threads=(1, 2, 3)):
        for count in threads:
            with as_if_large(count), reruns() as given_up:
                results = self.module(inputs)
            assert not given_up, "a region gave up"
            problems = self.differences(inputs, results)
            assert not problems, problems

    def assert_agrees_where_it_may(self, sizes):
        """Each case takes these sizes, unless eager has no answer for them or torch.export rules them out too."""
        inputs = self.example
        for place, ((name, (model, shapes)), own) in enumerate(zip(self.cases.items(), self.inputs(sizes))):
            try:
                model(*own)
            except (RuntimeError, IndexError, ValueError):
                continue
            try:
                self.module(resized := [*inputs[:place], own, *inputs[place + 1 :]])
                inputs = resized
            except fxfusion.InputError as refusal:
                assert not _export_takes(model, shapes, self.example[place], own), f"{name}: {refusal}"
        assert inputs is not self.example, "no case took the new sizes"
        self._assert_agrees_on(inputs)


def _export_takes(model, shapes, example, inputs):
    exported = torch.export.export(model, tuple(example), dynamic_shapes=[*map(_dims, shapes)]).module()
    try:
        exported(*inputs)
    except (AssertionError, RuntimeError):
        return False
    return True


def _dims(shape):
    if not torch.is_tensor(shape):
        return {axis: torch.export.Dim.AUTO for axis, size in enumerate(shape) if isinstance(size, str)}


class In16Bits(Together):
    """The cases' weights and inputs are cast. The reference is the float32 run of those."""

    def __init__(self, dtype, cases, sizes=None, **settings):
        self.dtype, self.cases = dtype, cases
        for (name, (model, _)), inputs in zip(cases.items(), self.inputs(sizes)):
            try:
                model.to(dtype)(*inputs)
            except NotImplementedError:  # by torch, in 16 bits
                cases = {other: each for other, each in cases.items() if other != name}
        super().__init__(cases, sizes, **settings)

    def inputs(self, sizes=None):
        return _cast(super().inputs(sizes), self.dtype)

    def differences(self, inputs, results):
        with torch.no_grad():
            wide = copy.deepcopy(self.model).float()(_cast(inputs, torch.float32))
            found = zip(self.cases, wide, self.model(inputs), results)
        problems = {}
        for name, *answers in found:
            for exact, eager, ours in zip(*map(pytree.tree_leaves, answers), strict=True):
                assert (ours.dtype, ours.shape) == (eager.dtype, eager.shape), name
                counts = eager.isfinite()
                torch.testing.assert_close(ours[~counts], eager[~counts], equal_nan=True, msg=name)
                if problem := farther_than_eager(exact, eager, ours):
                    problems[name] = problem
        return problems


def _cast(inputs, dtype):
    return [[x.to(dtype) if x.is_floating_point() else x for x in own] for own in inputs]
