"""PyTorch's operator samples, and a few of ours, as cases."""

import functools
import random
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch
from torch.testing._internal import common_methods_invocations as database

from fxfusion.support.torch_internals import pytree

from .own_samples import OWN_SAMPLES

# It would seed eager alone, since a seed is not captured. The suite seeds both sides.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

UNDEFINED = {
    **dict.fromkeys(
        ["empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"],
        "the result is uninitialised memory",
    ),
}
# How many samples of each op are run in each dtype. None is all of them.
SAMPLES = {
    torch.float32: None,
    torch.int64: 24,
    torch.bool: 6,
}
HALVES = {torch.bfloat16: 12, torch.float16: 12}  # with --halves, in place of the others
# And one sample in each of these.
RARE_DTYPES = [torch.int32, torch.float64, torch.bfloat16, torch.float16, torch.complex64]


@dataclass(frozen=True, eq=False)
class Case:
    op: str
    dtype: torch.dtype
    number: int
    function: Any
    leaves: list
    spec: Any
    dynamic: bool = False
    is_held_near: bool = False  # to the float32 run of its 16-bit values
    watched: bool = False  # the model also asks where its result is NaN

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if torch.is_tensor(leaf)]

    def __call__(self, tensors):
        remaining = iter(tensors)
        leaves = [next(remaining) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        result = self.function(*args, **kwargs)
        if self.watched:
            return pytree.tree_map_only(torch.Tensor, lambda y: (y, y != y), result)
        return result

    def __str__(self):
        shown = [f"{leaf.dtype}{list(leaf.shape)}" if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        arguments = str(pytree.tree_unflatten(shown, self.spec)).replace("torch.", "").replace("'", "")
        return f"{self.op} #{self.number}{' dynamic' * self.dynamic}{' watched' * self.watched} {arguments}"

    def behind_an_op(self):
        """A view of an input stays in torch, so the view is taken of something that is computed."""

        def function(first, *args, **kwargs):
            computed = pytree.tree_map_only(torch.Tensor, lambda x: torch.where(x == x, x, x), first)
            return self.function(computed, *args, **kwargs)

        return replace(self, function=function)


@functools.cache
def operators():
    return {info.full_name: info for info in database.op_db if info.full_name not in UNDEFINED} | OWN_SAMPLES


def cases_of(op, seed, most=None, halves=False):
    """All static cases of an op, or at most so many in float32 and fewer in the other dtypes."""
    source, found = operators()[op], []
    rare = RARE_DTYPES if most is None else some(RARE_DTYPES, 1, seed, op)
    for dtype, count in (HALVES if halves else SAMPLES | dict.fromkeys(rare, 1)).items():
        calls = list(enumerate(_calls(source, dtype)))
        limit = min(count, 1 + most // 4) if count and most else count or most or len(calls)
        for number, (function, args, kwargs) in some(calls, limit, seed, op, dtype):
            flat = pytree.tree_flatten((args, kwargs), is_leaf=lambda item: isinstance(item, torch.Size))
            found.append(Case(op, dtype, number, function, *flat, is_held_near=halves))
    return found


def _calls(source, dtype):
    for seed in (torch.default_generator.manual_seed, random.seed, numpy.random.seed):
        seed(0)
    if isinstance(source, database.OpInfo):
        if dtype not in source.supported_dtypes("cpu"):
            return []
        # sample_inputs would walk the stack for each sample, which costs more than judging it.
        samples = source.sample_inputs_func(source, "cpu", dtype, False)
        return [(source.op, (sample.input, *sample.args), sample.kwargs) for sample in samples]
    make = functools.partial(torch.testing.make_tensor, dtype=dtype, device="cpu")
    return [(source.function, tuple(map(make, source.shapes)), {})] if dtype in source.dtypes else []


def some(items, count, *seed):
    """A seeded choice, in the order given."""
    places = random.Random(str(seed)).sample(range(len(items)), min(count, len(items)))
    return [items[place] for place in sorted(places)]
