"""Weights that are packed or compiled in as they load, through every way to pickle them."""

import io
import pickle
from functools import partial
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch
from helpers import randomized
from processes import WITH_TORCH
from torch import nn
from torch.testing import assert_close

import fxfusion
from fxfusion.runtime import pickling


def build(target):
    if target == "onnxruntime":
        pytest.importorskip("onnxruntime")
    layers = nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten(), nn.LayerNorm(144)
    model, x = randomized(nn.Sequential(*layers)).eval(), torch.randn(2, 8, 7, 7)
    module = fxfusion.optimize(model, x, target=target, verify=False)
    assert module.packed or hasattr(module, "region")
    return module, x, model(x).detach()


def saved(module, is_zip=True):
    torch.save(module, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
    return io.BytesIO(file.getvalue())


load = partial(torch.load, weights_only=False)


@pytest.mark.parametrize("target", ["native", "codegen", "onnxruntime"])
def test_every_format_gives_the_answer(target):
    module, x, expected = build(target)
    twins = [pickle.loads(pickle.dumps(module, protocol)) for protocol in range(pickle.HIGHEST_PROTOCOL + 1)]
    for twin in [*twins, load(saved(module, is_zip=False)), load(saved(module), map_location="cpu")]:
        assert_close(twin(x), expected)


@pytest.mark.parametrize("target", ["native", "codegen"])
def test_weights_that_cannot_be_read_on_loading_are_refused(target):
    module, _, _ = build(target)
    with pytest.raises(fxfusion.ConfigError, match=r"device meta\. Load it without map_location"):
        load(saved(module), map_location="meta")
    with mock.patch.object(pickling, "_AsBytes", lambda item: item):  # as earlier releases wrote them
        file = saved(module, is_zip=False)
    with pytest.raises(fxfusion.ConfigError, match="legacy format"):
        load(file)


def test_the_zip_format_holds_weights_as_tensors():
    assert b"from_bytes" not in saved(build("codegen")[0]).getvalue()


def test_sharing_memory_moves_nothing_that_compiled_code_reads():
    module, x, expected = build("codegen")
    tensors = module.region.compiled.code.tensors
    addresses = [each.data_ptr() for each in tensors]
    received = pickle.loads(ForkingPickler.dumps(module.share_memory()))
    assert [each.data_ptr() for each in tensors] == addresses
    assert_close((module(x), received(x)), (expected, expected))


def test_modules_can_be_the_arguments_of_a_new_process():
    cases = [build(target) for target in ("native", "codegen")]
    check = "for module, x, expected in cases: assert (module(x) - expected).abs().max() < 1e-4"
    child = WITH_TORCH.Process(target=exec, args=(check, {"cases": cases}))
    child.start()
    child.join(300)
    assert child.exitcode == 0
