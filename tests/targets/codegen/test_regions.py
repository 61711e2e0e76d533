"""A compiled region as a module: other sizes and layouts, Python threads, and saving."""

import copy
import io
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, randomized
from strict_codegen import reruns
from targets.codegen.kernel_cases import exact_in, tied, with_cache
from targets.codegen.pass_cases import PASSES
from targets.codegen.together import Together, case, kernels_of, regions_of
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef

import fxfusion
from fxfusion.support.comparison import difference
from fxfusion.targets.codegen.runtime import memory
from fxfusion.targets.codegen.runtime.compiler import Compiler


def network():
    """It has every kernel that takes images."""
    layers = nn.Sequential(
        nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(16, 12, 3, padding=1), nn.SiLU(),
        nn.Conv2d(12, 40, 1), nn.ReLU6(), nn.Conv2d(40, 40, 3, 1, 1, groups=40),
        nn.Conv2d(40, 20, 1, groups=10), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(20, 5),
    )  # fmt: skip
    return randomized(layers).eval()


def block(m, x):
    q, k, v = m.heads(m.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    return m.down(F.silu(m.gate(x)) * m.up(x)) + (x @ x.mT).softmax(-1) @ x


def transformer():
    linears = {"heads": (16, 48), "gate": (16, 64), "up": (16, 64), "down": (64, 16)}
    return Fn(block, norm=nn.LayerNorm(16), **{name: nn.Linear(*sizes) for name, sizes in linears.items()})


def test_new_sizes_compile_nothing():
    cases = {
        "images": case(network(), ["batch", 3, "height", "width"]),
        "few channels": case(nn.Conv2d(3, 4, 2), ["batch", 3, "height", "width"]),
        "text": case(transformer(), ["batch", "length", 16]),
        "step": with_cache(1, "length"),
    }
    built = Together(cases, {"batch": 2, "height": 32, "width": 40, "length": 9})
    assert built.left_to_torch == []
    assert set(kernels_of(built.module)) == {"product", "sliding", "winograd", "attention", "planar"}
    with mock.patch.object(Compiler, "region", side_effect=AssertionError("it compiles")):
        for sizes in [(2, 32, 40, 9), (1, 12, 72, 2), (5, 20, 16, 130)]:
            built.assert_agrees(dict(zip(["batch", "height", "width", "length"], sizes)))


def test_inputs_may_lie_otherwise_than_the_example():
    model, x = network(), torch.randn(2, 3, 12, 12)
    module = fxfusion.optimize(model, x, target="codegen")
    others = [
        x.mT,
        x.contiguous(memory_format=torch.channels_last),
        x[:1].expand_as(x),
        x.repeat(1, 1, 1, 2)[..., 1::2],
    ]
    with reruns() as given_up:
        assert [difference(model(other), module(other)) for other in others] == [None] * len(others)
    assert not given_up


def test_a_kernel_gets_more_scratch_when_it_needs_it():
    built = Together({"wide": case(nn.MaxPool2d(3, 1), [1, 4, 11, 5000])}, planar=False)
    (region,) = regions_of(built.module)
    with mock.patch.object(region.code.memory, "scratch_bytes", 4096):
        built.assert_agrees(threads=[3])
        assert region.code.memory.scratch_bytes > 4096


def test_python_threads_share_a_module():
    model, length = transformer(), torch.export.Dim("length")
    module = fxfusion.optimize(model, torch.randn(2, 9, 16), dynamic_shapes=({1: length},), target="codegen")
    inputs = [torch.randn(2, 100 + 40 * place, 16) for place in range(4)]
    alone = [*map(module, inputs)]
    assert difference([*map(model, inputs)], alone) is None

    def repeats_itself(x, expected):
        return all(torch.equal(module(x), expected) for _ in range(100))

    with reruns() as given_up, ThreadPoolExecutor(len(inputs)) as pool:
        assert all(pool.map(repeats_itself, inputs, alone))
    assert not given_up


def with_every_packing():
    return Together(
        {
            "images": case(network(), [2, 3, 32, 32]),
            "gated": PASSES["builtin.GatedMlp"]()[0]["two linears"],
            "tied": tied(torch.bfloat16),
            "float16": case(exact_in(torch.float16, nn.Linear(5, 9)), [2, 5]),
            "stack": case(lambda m, x: x @ m.stack, [3, 2, 4], stack=torch.randn(3, 4, 5)),
        }
    )


@pytest.mark.parametrize("shape", [(2, 3, 32, 32), (2, 3, 12, 12)])
def test_a_state_dict_holds_the_weights_and_loads_into_a_like_module(shape):
    x, models = torch.randn(shape), (network(), network())
    first, second = (fxfusion.optimize(model, x) for model in models)
    twin, state = copy.deepcopy(second), first.state_dict()
    second.load_state_dict(state)
    for weight in state.values():
        weight.zero_()
    with reruns() as given_up:
        assert difference([models[0](x), models[0](x), models[1](x)], [first(x), second(x), twin(x)]) is None
    assert not given_up
    with pytest.raises(RuntimeError, match=r"Missing key.*weight0"):
        second.load_state_dict({})
    with pytest.raises(fxfusion.InputError, match="Give it to load_state_dict"):
        torch.func.functional_call(second, state, x)


TRACERS = {
    "make_fx": lambda module, x: make_fx(module)(x),
    "make_fx before dispatch": lambda module, x: make_fx(module, pre_dispatch=True)(x),
    "jit.trace": lambda module, x: torch.jit.trace(module, x),
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
    "compile": lambda module, x: torch.compile(module, backend="aot_eager", fullgraph=True),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_sees_a_module_that_has_been_called_often(tracer):
    model, (x, other) = nn.Sequential(nn.Linear(6, 20), nn.ReLU()).eval(), torch.randn(2, 3, 6)
    module = fxfusion.optimize(model, x)
    for _ in range(4):
        module(x)
    assert difference(model(other), TRACERS[tracer](module, x)(other)) is None


def test_every_packing_gives_its_weight_back():
    built = with_every_packing()
    torch.save(built.module, file := io.BytesIO())
    original, built.module = built.module, torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert difference(original.state_dict(), built.module.state_dict()) is None
    built.assert_agrees()
    assert copy.deepcopy(original)(built.example)[0].equal(original(built.example)[0])


def large_result():
    x = torch.randn(memory.LARGE_RESULT // 4)
    return fxfusion.optimize(nn.ReLU().eval(), x, verify=False), x


def test_a_large_result_that_was_dropped_serves_again():
    module, x = large_result()
    storage = StorageWeakRef(module(x).untyped_storage())
    assert StorageWeakRef((y := module(-x)).untyped_storage()) == storage
    assert torch.equal(y, (-x).relu()) and y._base is None
    assert y.resize_(len(x) + 1)[:-1].equal((-x).relu())


KEEPERS = {
    "itself": (lambda y: y, lambda kept: kept),
    "a view": (lambda y: y[None], lambda kept: kept[0]),
    "an array": (lambda y: y.numpy(), torch.from_numpy),
    "its storage": (lambda y: y.untyped_storage(), lambda kept: torch.empty(0).set_(kept)),
    "a capsule": (torch.to_dlpack, torch.from_dlpack),
    "a lazy copy": (torch._lazy_clone, lambda kept: kept),
}


@pytest.mark.parametrize("name", KEEPERS)
def test_a_large_result_that_anything_still_holds_is_left_alone(name):
    (module, x), (keep, read) = large_result(), KEEPERS[name]
    kept = keep(module(x))
    module(-x)
    assert torch.equal(read(kept), x.relu())


def test_a_large_result_that_was_shared_or_locked_does_not_serve_again():
    module, x = large_result()
    module(x).share_memory_()
    assert not module(x).is_shared()
    module(x).numpy()
    assert module(x).untyped_storage().resizable()


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages")
def test_a_large_result_asks_for_huge_pages():
    x = torch.randn(10 << 20)
    y = fxfusion.optimize(nn.ReLU().eval(), x, target="codegen")(x)
    assert torch.equal(y, x.relu()) and y.untyped_storage().nbytes() == x.nbytes
    areas = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    middle = y.data_ptr() + y.nbytes // 2
    assert ["hg" in flags for start, end, flags in areas if int(start, 16) <= middle < int(end, 16)] == [True]
