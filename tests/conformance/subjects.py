"""Cases with eager's answers, and the model that holds many of them."""

from contextlib import nullcontext

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxfusion.ir.literals import map_leaves
from fxfusion.support.comparison import difference
from fxfusion.support.torch_internals import pytree, storage_id
from tests.helpers import farther_than_eager

from . import values

OWN_VALUES = "its own values"


def seeded(function, tensors):
    tensors = map_leaves(tensors, values.copied)
    torch.default_generator.manual_seed(0)
    with torch.no_grad():
        return function(tensors), tensors


class Subject:
    """A case, and eager's answers. In a static case all tensors but the first are weights."""

    def __init__(self, case):
        result, after = seeded(case, case.tensors)
        draws = not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(0).get_state())
        writes = any(difference(y, x) for x, y in zip(after, case.tensors))
        memory = {storage_id(leaf) for leaf in pytree.tree_leaves(result) if torch.is_tensor(leaf)}
        is_view = not writes and after and storage_id(after[0]) in memory
        self.given = case
        self.case = case.behind_an_op() if is_view and "as_strided" not in case.op else case
        self.goes_alone = draws or writes
        self.is_dense = all(x.layout == torch.strided for x in case.tensors)
        count = len(case.tensors) if case.dynamic or writes else 1
        self.inputs, self.weights = case.tensors[:count], case.tensors[count:]
        self.trials = {OWN_VALUES: (self.inputs, self.eager(self.inputs))}
        for name in values.value_sets(case.dtype):
            self.offer(name, values.with_values(self.inputs, case.dtype, name))

    def eager(self, inputs, dtype=None):
        tensors = [*inputs, *self.weights]
        result, after = seeded(
            self.case, [x.to(dtype) if dtype and x.is_floating_point() else x for x in tensors]
        )
        return result, after[: len(inputs)]

    def offer(self, name, inputs):
        """Adds a trial, if eager has an answer for it."""
        if inputs and name not in self.trials:
            try:
                self.trials[name] = inputs, self.eager(inputs)
            except Exception:
                return

    def too_far_from_float32(self, name, actual):
        inputs, expected = self.trials[name]
        try:
            wide = self.eager(inputs, torch.float32)
        except Exception:
            return None
        found = zip(*map(pytree.tree_leaves, (wide, expected, actual)))
        return next(filter(None, (farther_than_eager(*each) for each in found)), None)

    def is_unstable(self, name):
        """True if eager has two answers: it disagrees with itself in float64, or without its fused attention."""
        inputs, expected = self.trials[name]
        for dtype, kernels in ((torch.float64, nullcontext()), (None, sdpa_kernel(SDPBackend.MATH))):
            try:
                with kernels:
                    second = self.eager(inputs, dtype)
            except Exception:
                continue
            for ours, theirs in zip(pytree.tree_leaves(expected), pytree.tree_leaves(second)):
                if torch.is_tensor(ours) and difference(ours, theirs.to(ours.dtype)):
                    return True
        return False


class Untraceable(Exception):
    """Holds the places of the cases that raised."""


class Batch(nn.Module):
    def __init__(self, subjects):
        super().__init__()
        self.cases = [(subject.case, len(subject.weights)) for subject in subjects]
        for place, subject in enumerate(subjects):
            for index, weight in enumerate(subject.weights):
                self.register_buffer(f"weight_{place}_{index}", values.copied(weight))
        self.eval()

    def forward(self, inputs):
        results, failed = [], []
        for place, (case, count) in enumerate(self.cases):
            weights = [getattr(self, f"weight_{place}_{index}") for index in range(count)]
            try:
                results.append(case([*inputs[place], *weights]))
            except Exception:
                if len(self.cases) == 1:
                    raise
                failed.append(place)
        if failed:
            raise Untraceable(failed)
        return results


def arguments(subjects):
    inputs = [[*map(values.copied, subject.inputs)] for subject in subjects]
    dims = [[[torch.export.Dim.AUTO] * x.ndim for x in tensors] for tensors in inputs]
    return Batch(subjects), (inputs,), None, (dims,) if subjects[0].case.dynamic else None


def export(subjects):
    model, args, _, dims = arguments(subjects)
    program = torch.export.export(model, args, dynamic_shapes=dims, strict=False)
    placeholders = program.graph.find_nodes(op="placeholder")
    fakes = iter(
        [node.meta["val"] for node in placeholders if node.name in program.graph_signature.user_inputs]
    )
    for subject in subjects if dims else ():
        own = [next(fakes) for _ in subject.inputs]
        for name in values.SIZES if subject.is_dense else ():
            subject.offer(name, values.with_sizes(subject.inputs, own, name))
    return program
