"""Whatever stops or accompanies a run, the caller's model and the registry stay as they were."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import randomized
from torch import fx, nn

from fxfusion import REG_DECOMPOSE_PASS, CustomPassStage, DecomposePass, PassError, PassRunner
from fxfusion.diagnostics import program
from fxfusion.pipeline.registry import registered_passes
from fxfusion.support.comparison import difference

X = torch.linspace(-1, 1, 96).reshape(2, 3, 4, 4)
LATE = CustomPassStage.AFTER_BUILTIN_FUSION


@pytest.fixture(params=["module", "graph"])
def model(request):
    """Checks afterwards that nothing about it has changed, and that it can still be optimised."""
    layers = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Tanh(), nn.Conv2d(3, 3, 1), nn.Tanh()
    model = randomized(nn.Sequential(*layers)).eval()
    model = fx.symbolic_trace(model) if request.param == "graph" else model

    def state():
        tensors = {name: (id(t), t.tolist()) for name, t in model.state_dict(keep_vars=True).items()}
        layers = [(id(layer), layer.training, sorted(vars(layer))) for layer in model.modules()]
        return tensors, layers, str(getattr(model, "graph", "")), model(X).tolist(), torch.is_grad_enabled()

    before = state()
    yield model
    assert state() == before
    assert difference(model(X), PassRunner(switches={"Tanh": "off"}).run(model, (X,)).module(X)) is None


def tanh_pass(interfere):
    @REG_DECOMPOSE_PASS(["tanh"], stage=LATE)
    class Tanh(DecomposePass):
        count = 0

        def replacement(self, node):
            self.count += 1
            half_built = (2 * node["input"]).sigmoid()
            interfere(self.count)
            return 2 * half_built - 1


@pytest.mark.parametrize(
    ("raised", "seen"), [(ValueError, PassError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_a_hook_that_raises(model, raised, seen):
    def second_time(count):
        if count == 2:
            raise raised

    tanh_pass(second_time)
    registry = registered_passes()
    with pytest.raises(seen):
        PassRunner(verify=True).run(model, (X,))
    assert registered_passes() == registry


def test_an_interrupt_while_verifying(model, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    tanh_pass(lambda count: None)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(program, "run_node", interrupt)
        PassRunner(verify=True).run(model, (X,))
    with ThreadPoolExecutor(1) as pool:  # no lock is left held
        assert (
            pool.submit(PassRunner(verify=True).run, model, (X,)).result(60).report["Tanh"].effect_times == 2
        )


def test_two_threads_share_a_runner_and_a_model(model, tmp_path):
    both_inside = threading.Barrier(2, timeout=60)
    tanh_pass(lambda count: both_inside.wait())
    registry, runner = registered_passes(), PassRunner(verify=True, dump_dir=tmp_path)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda x: runner.run(model, (x,)), [X, X[:1]]))
    for result, x in zip(results, [X, X[:1]]):
        assert result.report["Tanh"].effect_times == 2
        assert difference(model(x), result.module(x)) is None
    assert registered_passes() == registry
    assert len(list(tmp_path.glob("*_report.json"))) == 2
