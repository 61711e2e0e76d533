"""Every write to a weight takes effect, and the watch on weights does not change how they behave."""

import copy
import ctypes
import gc
import io
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from torch import nn
from torch.testing import assert_close

import fxfusion
from fxfusion import acceleration_report as report_of
from fxfusion.runtime import weight_watch
from fxfusion.runtime.weight_watch import MAX_UNSEALED_BYTES, WeightWatch
from fxfusion.support.torch_internals import copy_on_write, is_copy_on_write

SMALL, LARGE = 4, 72
assert 4 * SMALL**2 <= MAX_UNSEALED_BYTES < 4 * LARGE**2


def accelerate(model):
    return fxfusion.accelerate(model, progress=False, passes=[], verify=False)


def layer(width=LARGE):
    return nn.Sequential(nn.Linear(width, width)).eval()


def step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], 0.5, fused=True).step()


WRITES = {
    "one element through data": lambda w: w.data[-1, -1].add_(1),
    "numpy": lambda w: w.detach().numpy().fill(0.5),
    "dlpack": lambda w: torch.from_dlpack(w.detach()).neg_(),
    "storage": lambda w: w.untyped_storage().fill_(0),
    "address": lambda w: ctypes.memset(w.data_ptr(), 0, 8),
    "fused optimiser": step,
    "statistics": lambda w: F.batch_norm(torch.ones(2, len(w)), w.data[0], w.data[1], training=True),
    "transposed data": lambda w: setattr(w, "data", w.data.t()),
    "new data": lambda w: setattr(w, "data", w * 2),
    "swap": lambda w: torch.utils.swap_tensors(w, nn.Parameter(w * 2)),
    "shared memory": lambda w: w.share_memory_().data.add_(1),
}


@pytest.mark.parametrize("width", [SMALL, LARGE])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_the_watch_sees_a_write(write, width):
    tensors = [nn.Parameter(torch.randn(width, width))]
    watch = WeightWatch(tensors, own=tensors)
    assert watch.holds(tensors) and is_copy_on_write(tensors[0]) == (width == LARGE)
    write(tensors[0])
    assert WeightWatch(tensors, own=tensors).contents != watch.contents  # which seals it again
    assert not watch.holds(tensors)


@pytest.mark.parametrize("can_start", [True, False])
def test_digests_are_taken_once_each_on_several_threads(monkeypatch, counted, can_start):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    tensors = [torch.randn(LARGE + n, LARGE) for n in range(6)]
    expected = WeightWatch(tensors).contents  # which seals nothing
    monkeypatch.setattr(weight_watch, "BYTES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    if not can_start:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    started, digests = counted(threading.Thread, "start"), counted(weight_watch, "_digest")
    for _ in range(2):
        assert WeightWatch(tensors, own=tensors).contents == expected
    assert len(digests) == 6 and len(started) == (2 if can_start else 1)


LOANS = {
    "numpy": lambda w: w.detach().numpy(),
    "dlpack": np.from_dlpack,
    "dlpack to torch": torch.from_dlpack,
    "slice of the storage": lambda w: w.untyped_storage()[0:4],
}


@pytest.mark.parametrize("lend", LOANS.values(), ids=LOANS)
def test_memory_is_compared_for_as_long_as_it_is_lent(lend):
    tensors = [torch.randn(LARGE, LARGE)]
    address, loan = tensors[0].data_ptr(), lend(tensors[0])
    watch = WeightWatch(tensors, own=tensors)
    assert watch.holds(tensors) and not is_copy_on_write(tensors[0])
    ctypes.memset(address, 0, 4)
    assert not watch.holds(tensors)
    watch = WeightWatch(tensors, own=tensors)
    del loan
    assert not watch.holds(tensors)
    assert WeightWatch(tensors, own=tensors).contents == watch.contents and is_copy_on_write(tensors[0])


@pytest.mark.parametrize("inference", [False, True])
def test_writes_through_an_array_that_was_made_earlier_take_effect(inference):
    with torch.inference_mode(inference):
        model, x = layer(), torch.randn(2, LARGE)
        fast = accelerate(model)
        arrays = [each[0].weight.detach().numpy() for each in (fast, model)]
        for value in (1, 2):
            assert_close(fast(x), model(x))
            for array in arrays:
                array[0, 0] = value
        assert_close(fast(x), model(x))
    assert len(report_of(fast).graphs) == 3


@torch.enable_grad()
def test_reads_build_nothing_and_leave_the_weights_sealed_and_in_place():
    fast, x = accelerate(layer()), torch.randn(2, LARGE)
    result, address = fast(x), fast[0].weight.data_ptr()
    gc.collect()  # what the build has left
    for read in (pickle.dumps, lambda m: torch.save(m.state_dict(), io.BytesIO()), copy.deepcopy):
        read(fast)
        assert_close(fast(x), result)
        assert is_copy_on_write(fast[0].weight)
    assert len(report_of(fast).graphs) == 1 and fast[0].weight.data_ptr() == address


def test_weights_that_come_later_are_sealed_too():
    fast, x = accelerate(layer()).double(), torch.randn(2, LARGE).double()
    fast(x)
    assert is_copy_on_write(fast[0].weight)
    fast[0].weight.data.zero_()
    assert_close(fast(x), fast[0].bias.expand_as(x))


def test_a_write_by_another_process_to_shared_memory_takes_effect():
    fast, x = accelerate(layer()), torch.randn(2, LARGE)
    fast(x)
    sent = pickle.loads(ForkingPickler.dumps(fast))  # as through a queue
    assert "forward" not in vars(sent)
    assert_close(fast(x), sent(x))
    assert len(report_of(fast).graphs) == 1
    sent[0].weight.detach().numpy()[0] = 0
    assert_close(fast(x), sent(x))


def test_mapped_weights_and_views_of_one_buffer(tmp_path):
    torch.save(torch.randn(2, LARGE, LARGE), tmp_path / "flat.pt")
    first, second = map(nn.Parameter, torch.load(tmp_path / "flat.pt", mmap=True))
    model, x = (
        Fn(lambda m, x: x @ m.a @ m.b + m.row, a=first, b=second, row=second.data[0]),
        torch.randn(LARGE),
    )
    fast = accelerate(model)
    for _ in range(2):
        assert_close(fast(x), model(x))
        for each in (fast, model):
            each.row.zero_()
    assert not fast.b[0].any()


def test_the_callers_tensors_are_left_alone():
    model, x, table = layer(), torch.randn(2, LARGE), torch.randn(LARGE, LARGE)
    fast = accelerate(model)
    globals()["TABLE"] = table
    uses_global = accelerate(Fn(lambda m, x: x @ TABLE))  # noqa: F821
    fast(x), uses_global(x)
    assert not is_copy_on_write(table) and not is_copy_on_write(model[0].weight)
    table.numpy()[0] = 0
    assert_close(uses_global(x), x @ table)


@torch.enable_grad()
def test_weights_are_ordinary_parameters():
    fast, x = accelerate(nn.Sequential(*layer(SMALL), *layer(SMALL)).eval()), torch.randn(2, SMALL)
    fast(x)
    assert {*map(type, fast.parameters())} == {nn.Parameter}
    losses = [each(x.requires_grad_()).square().sum() for each in fast]
    for each, loss in zip(fast, losses):
        loss.backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    nn.utils.parametrizations.weight_norm(fast[0])
    fast[1].bias.requires_grad_(False).resize_(2 * SMALL).zero_()


def test_a_tensor_that_cannot_be_watched_keeps_a_part_eager():
    fast, x = accelerate(Fn(lambda m, x: m.links @ x, links=torch.eye(2).to_sparse())), torch.ones(2, 2)
    for scale in (1, 2):
        assert_close(fast(x), x * scale)
        fast.links.values().mul_(2)


def test_an_attribute_of_a_weight_is_read():
    model = Fn(lambda m, x: x * m.w * getattr(m.w, "gain", 1), w=nn.Parameter(torch.ones(2)))
    model.w.gain = 2
    fast = accelerate(model)
    for gain in (2, 3):
        fast.w.gain = gain
        assert fast(torch.ones(2)).tolist() == [gain, gain]


def test_the_last_write_of_another_thread_is_seen():
    tensors = [torch.zeros(1024, 1024)]
    for _ in range(10):
        writer = threading.Thread(target=lambda: [tensors[0].add_(1) for _ in range(5)])
        watch = WeightWatch(tensors, own=tensors)
        writer.start()
        while writer.is_alive():
            watch = watch if watch.holds(tensors) else WeightWatch(tensors, own=tensors)
        assert not watch.holds(tensors) or watch.contents == WeightWatch([tensors[0].clone()]).contents


@pytest.mark.parametrize("inference", [False, True])
def test_a_write_that_began_before_the_seal_is_seen(inference, monkeypatch):
    """The steps of an op in place, with a watch begun between them."""
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    with torch.inference_mode(inference):
        tensors = [torch.ones(LARGE, LARGE)]
    address = tensors[0].data_ptr()
    watch = WeightWatch(tensors, own=tensors)
    ctypes.memset(address, 0, 4)
    torch.autograd.graph.increment_version(tensors)
    assert not watch.holds(tensors)
    later = WeightWatch(tensors, own=tensors)
    assert later.contents == WeightWatch([tensors[0].clone()]).contents != watch.contents
    assert later.holds(tensors) and is_copy_on_write(tensors[0]) != inference


def test_such_a_write_is_seen_through_another_tensor_on_the_storage():
    written = torch.ones(LARGE, LARGE)
    both, address = [written, written.data], written.data_ptr()
    watches = [(WeightWatch(tensors, own=both), tensors) for tensors in (both, both[1:])]
    assert is_copy_on_write(written) and all(watch.holds(tensors) for watch, tensors in watches)
    ctypes.memset(address, 0, 4)
    torch.autograd.graph.increment_version(written)
    assert not any(watch.holds(tensors) for watch, tensors in watches)
    assert WeightWatch(both, own=both).contents == WeightWatch([written.clone()]).contents * 2


def test_a_buffer_that_once_was_an_inference_tensor(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    fast, x = accelerate(Fn(lambda m, x: x @ m.table, table=torch.ones(LARGE, LARGE))), torch.ones(LARGE)
    with torch.inference_mode():
        fast.table = torch.ones(LARGE, LARGE)
    fast.table.data = torch.eye(LARGE)
    with torch.no_grad():
        assert_close(fast(x), x)


def test_a_pointer_that_was_taken_during_the_seal_is_not_trusted(monkeypatch):
    tensors, arrays = [torch.ones(LARGE, LARGE)], []

    def lend_and_mark(tensor):
        arrays.append(tensor.numpy())
        copy_on_write(tensor)

    monkeypatch.setattr(weight_watch, "copy_on_write", lend_and_mark)
    watches = [WeightWatch(tensors, own=tensors) for _ in range(2)]
    assert all(watch.holds(tensors) for watch in watches)
    arrays[0][0, 0] = 2
    assert not any(watch.holds(tensors) for watch in watches)


def test_weights_that_were_copied_in_inference_mode_are_sealed_again(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    with torch.inference_mode():
        fast = accelerate(layer())
        fast[0].weight.zero_()
        assert_close(fast(torch.ones(LARGE)), fast[0].bias)
    assert is_copy_on_write(fast[0].weight)


@pytest.mark.parametrize("assigned_later", [False, True])
def test_a_large_buffer_that_forward_grows(assigned_later):
    def forward(m, x):
        if len(m.table) < len(x):
            m.table.resize_(len(x)).fill_(2)
        return x + m.table[: len(x)]

    model = Fn(forward)
    model.register_buffer("table", torch.ones(LARGE**2))
    fast = accelerate(model)
    if assigned_later:
        fast.table = torch.ones(LARGE**2)
    for size, expected in [(4, 1), (2 * LARGE**2, 2), (4 * LARGE**2, 2), (4, 2)]:
        assert_close(fast(torch.zeros(size)), torch.full((size,), float(expected)))
