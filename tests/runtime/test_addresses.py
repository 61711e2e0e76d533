"""Code outside torch reads an input only where the input has its values."""

import pytest
import torch
from helpers import Fn, weight
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import fxfusion
from fxfusion import REG_TARGET, InputError, Target

SHAPE = 6, 32


def misaligned():
    memory = bytearray(4 * 6 * 32 + 1)
    return torch.frombuffer(memory, dtype=torch.float32, offset=1).view(SHAPE).normal_()


class Subclass(torch.Tensor):
    pass


ODD = {
    "ZeroTensor": lambda: torch._efficientzerotensor(SHAPE),
    "a view of a ZeroTensor": lambda: torch._efficientzerotensor((7, 32))[1:],
    "negative bit": lambda: torch._neg_view(torch.randn(SHAPE)),
    "imaginary part of a conjugate": lambda: torch.randn(SHAPE, dtype=torch.cfloat).conj().imag,
    "misaligned": misaligned,
    "subclass": lambda: torch.randn(SHAPE).as_subclass(Subclass),
}


class ByAddress(Target):
    """A vendor's engine, which trusts what it is handed."""

    def supports(self, node):
        return True

    def compile(self, region, inputs):
        def run(x):
            assert x.data_ptr() % 4 == 0 and x.untyped_storage().data_ptr() and not x.is_neg()
            return region(x)

        return run


def build(target):
    if target == "onnxruntime":
        pytest.importorskip("onnxruntime")
    REG_TARGET("by_address")(ByAddress)
    model = Fn(lambda m, x: (x + m.shift).tanh(), shift=weight(32)).requires_grad_(False)
    result = fxfusion.PassRunner(target=target, verify=False).run(model, torch.randn(SHAPE))
    assert result.report[f"engine.{target}"].effect_times == 1
    return model, result.module


@pytest.mark.parametrize("target", ["codegen", "onnxruntime", "inductor", "by_address"])
def test_an_odd_input_gives_the_answer_and_one_without_memory_is_refused(fresh_dynamo, target):
    model, module = build(target)
    for name, make in ODD.items():
        if (target, name) != ("inductor", "subclass"):  # which would compile again
            assert_close(module(x := make()), model(x), msg=name)
    for first_row, kept_bytes in [(0, 0), (1, 0), (0, 64), (1, 4 * 6 * 32)]:
        x = torch.randn(7, 32)[first_row : first_row + 6]
        x.untyped_storage().resize_(kept_bytes)
        try:  # a failure must not print x
            module(x)
            refusal = ""
        except InputError as error:
            refusal = str(error)
        del x
        assert "its storage has been resized" in refusal
    with pytest.raises(InputError, match="dense"):
        module(torch.randn(SHAPE).to_mkldnn())


@pytest.mark.parametrize("target", ["codegen", "onnxruntime"])
def test_an_input_can_be_resized_after_the_call(target):
    build(target)[1](x := torch.randn(SHAPE))
    assert x.resize_(100, 32).shape == (100, 32)


def test_a_tracer_gets_no_tensor_whose_address_the_code_holds():
    model, module = build("codegen")
    traced = make_fx(module)(x := torch.randn(SHAPE))
    assert_close(traced(2 * x), model(2 * x))
    held = {each.data_ptr() for each in module.region.compiled.code.tensors}
    seen = {getattr(traced, node.target).data_ptr() for node in traced.graph.find_nodes(op="get_attr")}
    assert held and seen and not held & seen


def test_onnx_runtime_is_never_taken_for_a_constant():
    _, module = build("onnxruntime")
    with pytest.raises(InputError):
        make_fx(module)(torch.randn(SHAPE))
    with forward_ad.dual_level(), pytest.raises(InputError):
        module(forward_ad.make_dual(torch.randn(SHAPE), torch.ones(SHAPE)))


def test_no_result_of_onnx_runtime_lies_in_an_input():
    pytest.importorskip("onnxruntime")
    model = Fn(lambda m, x: (x.clone(), x.clone().flatten(), x.sin()))
    results = fxfusion.optimize(model, x := torch.randn(SHAPE), target="onnxruntime")(x)
    expected = model(x)
    x.zero_()
    assert_close(results, expected)
