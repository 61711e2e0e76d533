import dataclasses

import hypothesis
import pytest
import torch
from fuzz.oracle import Tally, check
from hypothesis import strategies as st

from fxfusion import REG_DECOMPOSE_PASS, DecomposePass, PassRunner
from fxfusion.pipeline.registry import registered_passes
from fxfusion.pipeline.target_registry import find_target
from fxfusion.testing.programs import FRAGMENTS, FRAGMENTS_FOR, build

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SEEDS = st.integers(0, 2**32)
# A fragment's choices hang on one seed, so that shrinking a failure drops whole fragments.
PROGRAMS = st.builds(
    build, SEEDS, st.lists(st.tuples(st.sampled_from(FRAGMENTS), SEEDS), min_size=1, max_size=5)
)


def fuzz(count, seed, tally, targets=("portable", "native"), phases=("generate", "shrink")):
    @hypothesis.settings(
        max_examples=count,
        phases=[hypothesis.Phase[name] for name in phases],
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.seed(seed)
    @hypothesis.given(PROGRAMS)
    def agrees_with_eager(program):
        hypothesis.note(str(program))
        hypothesis.assume(str(program) not in passed)
        check(program, tally, targets)
        passed.add(str(program))

    passed = set()
    agrees_with_eager()


def test_the_default_pipeline_agrees_with_eager(request, tally):
    count = request.config.getoption("--fuzz-programs")
    targets = request.config.getoption("--fuzz-targets").split(",")
    fuzz(count, request.config.getoption("--fuzz-seed"), tally, targets)
    assert len(tally.programs) >= count
    assert len(tally.rewritten) >= count / 2
    assert len(tally.ill_conditioned) <= count / 20


def test_onnx_runtime_agrees_with_eager(request):
    pytest.importorskip("onnxruntime")
    tally = Tally()
    fuzz(10, request.config.getoption("--fuzz-seed"), tally, ["onnxruntime"])
    assert tally.fired["engine.onnxruntime"] >= 5


@pytest.mark.parametrize("name", [name for name, info in registered_passes().items() if info.builtin])
def test_every_built_in_pass_fires_on_some_program(name):
    assert name in FRAGMENTS_FOR, "give this pass a fragment in fxfusion/testing/programs"

    # Listing the passes lets a lowering for another target run without that target's engine.
    passes = None
    if name in find_target("onnxruntime").cls.passes:
        passes = [
            info.name for info, skipped in PassRunner(target="onnxruntime").schedule(True) if not skipped
        ]

    def fires(fragment, seed):
        program = dataclasses.replace(build(seed, [(fragment, seed)]), traced=True, dynamic=False)
        runner = PassRunner(tune=seed % 2 == 1, passes=passes)
        return program.case().run(runner).report[name].effect_times

    assert any(fires(fragment, seed) for seed in range(60) for fragment in FRAGMENTS_FOR[name])


def test_the_strides_that_a_user_s_pass_changes_stay_hidden(request):
    @REG_DECOMPOSE_PASS(["linear", "conv2d", "add", "mul", "relu", "softmax", "cat"])
    class OtherStrides(DecomposePass):
        def replacement(self, node):
            result = node.node.target(*node.args, **node.node.kwargs)
            return result.transpose(0, -1).contiguous().transpose(0, -1)

    tally = Tally()
    fuzz(15, request.config.getoption("--fuzz-seed"), tally)
    assert tally.fired["OtherStrides"]


def test_the_fuzzer_finds_a_wrong_pass():
    @REG_DECOMPOSE_PASS(["linear"])
    class ForgetsTheBias(DecomposePass):
        def replacement(self, node):
            return torch.matmul(node["input"], node["weight"].t())

    with pytest.raises(AssertionError, match=r"ForgetsTheBias.*largest error"):
        fuzz(100, 0, Tally(), phases=["generate"])
