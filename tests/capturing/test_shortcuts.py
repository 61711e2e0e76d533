"""What capture does to make export quicker shows nowhere else."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import Fn
from torch import fx, nn
from torch.fx.experimental import proxy_tensor
from torch.overrides import TorchFunctionMode

import fxfusion
from fxfusion.capturing import exporting
from fxfusion.capturing.shortcuts import shortcuts
from fxfusion.support.torch_internals import function_modes


class Seen(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


def test_another_thread_traces_as_ever():
    # The roles are swapped, since torch 2.11 crashes once a thread that made the first fake tensor has ended.
    with ThreadPoolExecutor(1) as pool:
        pool.submit((exporting_elsewhere := shortcuts()).__enter__).result()
        try:
            module = proxy_tensor.make_fx(lambda x: x.sin())(torch.ones(2))
        finally:
            pool.submit(exporting_elsewhere.__exit__, None, None, None).result()
    assert not isinstance(module, fx._lazy_graph_module._LazyGraphModule)
    assert next(iter(module.graph.nodes)).meta["tensor_meta"].shape == (2,)


def test_the_work_of_our_modes_does_not_grow_with_unused_weights():
    def calls_seen(layers):
        model = Fn(lambda self, x: x.sin(), unused=nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))))
        exporting.trace_module(model, (torch.ones(2),), {}, None, True, seen := Seen())
        return seen.names

    few = calls_seen(1)
    assert "sin" in few and len(calls_seen(5)) == len(few)


@pytest.mark.parametrize("forward", [lambda self, x: x.sin(), lambda self, x: x.view(7)])
def test_the_callers_modes_are_left_in_place(forward):
    with torch.device("cpu"), Seen():
        before = function_modes()
        with contextlib.suppress(fxfusion.InputError):
            fxfusion.optimize(Fn(forward), torch.ones(2))
        assert function_modes() == before
