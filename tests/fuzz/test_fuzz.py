import dataclasses
import itertools
import os
import re

import pytest
import torch
from fuzz.campaign import fuzz, fuzz_in_child
from fuzz.oracle import Tally
from helpers import exact_passes
from strict_codegen import as_if_large

from fxfusion import REG_DECOMPOSE_PASS, DecomposePass, PassRunner
from fxfusion.pipeline.target_registry import find_target
from fxfusion.testing.programs import FRAGMENTS_FOR, build

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_no_failure(tally):
    if tally.failures:
        pytest.fail("\n\n".join(tally.failures), pytrace=False)


def test_the_default_pipeline_agrees_with_eager(request, tally):
    count, seed, first, targets = (
        request.config.getoption(f"--fuzz-{name}") for name in ("programs", "seed", "first", "targets")
    )
    for outcome in fuzz_in_child(seed, itertools.count(first), targets.split(",")):
        tally.add(outcome)
        for failure in outcome.failures:
            print(failure, flush=True)
        if len(tally.programs) == count:
            break
    assert_no_failure(tally)
    assert len(tally.rewritten) >= count // 2
    assert len(tally.ill_conditioned) <= count / 20
    assert len(tally.refused) <= count / 20


def test_onnx_runtime_agrees_with_eager(request):
    pytest.importorskip("onnxruntime")
    tally = fuzz(request.config.getoption("--fuzz-seed"), range(10), ["onnxruntime"])
    assert_no_failure(tally)
    assert tally.fired["engine.onnxruntime"] >= 5


@pytest.mark.parametrize("name", exact_passes())
def test_every_built_in_pass_fires_on_some_program(name):
    assert name in FRAGMENTS_FOR, "give this pass a fragment in fxfusion/testing/programs"

    # Listing the passes lets a lowering for another target run without that target's engine.
    passes = None
    for target in ("codegen", "onnxruntime"):
        if name in find_target(target).cls.passes:
            passes = [info.name for info, skipped in PassRunner(target=target).schedule(True) if not skipped]

    def fires(fragment, seed):
        program = dataclasses.replace(build(seed, [(fragment, seed)]), traced=True, dynamic=False)
        runner = PassRunner(tune=seed % 2 == 1, passes=passes, target="native")
        with as_if_large():
            return program.case().run(runner).report[name].effect_times

    assert any(fires(fragment, seed) for seed in range(60) for fragment in FRAGMENTS_FOR[name])


def test_the_strides_that_a_user_s_pass_changes_stay_hidden(request):
    @REG_DECOMPOSE_PASS(["linear", "conv2d", "add", "mul", "relu", "softmax", "cat"])
    class OtherStrides(DecomposePass):
        def replacement(self, node):
            result = node.node.target(*node.args, **node.node.kwargs)
            return result.transpose(0, -1).contiguous().transpose(0, -1)

    tally = fuzz(request.config.getoption("--fuzz-seed"), range(15))
    assert_no_failure(tally)
    assert tally.fired["OtherStrides"]


def test_the_fuzzer_finds_a_wrong_pass():
    @REG_DECOMPOSE_PASS(["linear"])
    class ForgetsTheBias(DecomposePass):
        def replacement(self, node):
            return torch.matmul(node["input"], node["weight"].t())

    failures = (failure for number in range(100) for failure in fuzz(0, [number]).failures)
    assert re.search(r"ForgetsTheBias.*largest error", next(failures))


def crash_on_the_second(seed, number, targets):
    return os._exit(1) if number == 1 else Tally({number})


def test_a_crash_does_not_hide_the_programs_after_it():
    first, second, third = fuzz_in_child(0, range(3), ["native"], crash_on_the_second)
    assert (first.programs, third.programs) == ({0}, {2})
    assert second.failures[0].startswith("Program 1: the process died")
