"""A change in anything that a pass depends on changes Inductor's cache key, or turns the cache off."""

import runpy
import sys
import types

import pytest

import fxfusion

PASS = """
import dataclasses, enum, functools, logging, math, os, threading
import torch
import fxfusion
import scale_helpers
{}

@fxfusion.REG_DECOMPOSE_PASS(["neg"])
class Negate(fxfusion.DecomposePass):
    def replacement(self, node):
        return helper(node["input"])
"""
SCALE = "def scale(x, k=1):\n    return x * k * VALUE\n"
HELPERS = {
    "cached": SCALE + "helper = functools.cache(scale)",
    "lru": SCALE + "helper = functools.lru_cache(maxsize=2)(scale)",
    "partial": SCALE + "helper = functools.partial(scale, k=2)",
    "partial's argument": "helper = functools.partial(torch.mul, other=VALUE)",
    "object": "class H:\n    def __call__(self, x): return x * VALUE\nhelper = H()",
    "method": "class H:\n    def f(self, x): return x * VALUE\nhelper = H().f",
    "slots": "class H:\n    __slots__ = 'k',\n    def __call__(s, x): return x * s.k\nhelper = H(); helper.k = VALUE",
    "hidden state": "class H:\n    def __getstate__(s): return {}\nhelper = H(); helper.k = VALUE",
    "layer": "class H(torch.nn.Module):\n    def forward(self, x): return x * VALUE\nhelper = H()",
    "dataclass": "@dataclasses.dataclass\nclass C:\n    k: int = VALUE\nhelper = lambda x: x * C().k",
    "enum": "class E(enum.IntEnum):\n    K = VALUE\nhelper = lambda x: x * E.K",
    "decorated": SCALE + "helper = torch.no_grad()(scale)",
    "attribute": "helper = lambda x: x * helper.k\nhelper.k = VALUE",
    "module": "helper = lambda x: scale_helpers.scale(x) * math.pi",
    "module handed on": "use = lambda m, x: m.scale(x)\nhelper = lambda x: use(scale_helpers, x)",
    "computed name": "helper = lambda x, n='le': getattr(scale_helpers, 'sca' + n)(x)",
    "inner import": "def helper(x):\n    from scale_helpers import scale\n    return scale(x)",
    "logging": "log = logging.getLogger('mine')\nhelper = lambda x: log.info('') or x * VALUE",
}


@pytest.fixture
def uuid(tmp_path, monkeypatch):
    def key(source, value):
        helpers = types.ModuleType("scale_helpers")
        exec(SCALE.replace("VALUE", str(value)), vars(helpers))
        monkeypatch.setitem(sys.modules, "scale_helpers", helpers)
        (tmp_path / "negate.py").write_text(PASS.format(source.replace("VALUE", str(value))))
        return fxfusion.inductor_pass([runpy.run_path(str(tmp_path / "negate.py"))["Negate"]]).uuid()

    return key


@pytest.mark.parametrize("source", HELPERS.values(), ids=HELPERS)
def test_the_key_follows_a_helper(source, uuid):
    first, again, changed = (uuid(source, value) for value in (2, 2, 3))
    assert first == again and len({first, changed, None}) == 3


@pytest.mark.parametrize(
    "source",
    [
        "lock = threading.Lock()\nhelper = lambda x: lock and x",
        "helper = lambda x: x * int(os.environ['K'])",
        "helper = lambda x: globals()['f'](x)",
        "def helper(x):\n    import not_yet_imported",
    ],
)
def test_what_cannot_be_described_turns_the_cache_off(source, uuid):
    assert uuid(source, 2) is None


def test_the_built_in_passes_have_a_key():
    assert fxfusion.inductor_pass().uuid() is not None
