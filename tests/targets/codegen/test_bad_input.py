"""Whatever is wrong with the compiler or the cache, the result is right and there is one warning."""

import copy
import math
import os
import re
import shlex
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from strict_codegen import as_if_large, reruns
from targets.codegen.kernel_cases import attend
from targets.codegen.pass_cases import depthwise, layers
from targets.codegen.together import Together, case, regions_of
from torch import nn

import fxfusion
from fxfusion.support.comparison import difference
from fxfusion.targets.codegen.runtime import libraries

CC = shlex.join(shlex.split(os.environ.get("CC", "cc")))


def run(model, x):
    """The module, which is right, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module = fxfusion.optimize(model.eval(), x, target="codegen")
        assert difference(model(x), module(x)) is None
    return module, [str(each.message) for each in caught if each.category is UserWarning]


def two_loops(factor=2):
    """Two regions, and no kernel to compile."""
    return run(Fn(lambda m, x: (x * factor).sin().sort().values.cos() + 1), torch.randn(3, 5))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FXFUSION_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compile_with(tmp_path, monkeypatch):
    """Puts a line of shell in front of the compiler."""

    def install(line):
        (tmp_path / "cc").write_text(f'{line}\nexec {CC} "$@"\n')
        monkeypatch.setenv("CC", shlex.join(["sh", str(tmp_path / "cc")]))

    return install


def assert_falls_back(cause):
    module, (warning,) = run(
        nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2)), torch.randn(2, 3, 8, 8)
    )
    assert not regions_of(module)
    assert re.search(f"slower, because .*{cause}.*Install GCC", warning), warning


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no-such-compiler", "cannot be run"),
        ("true", "does not behave"),
        ("false", "exit status 1"),
        ("'", "cannot be read"),
    ],
)
def test_no_compiler(monkeypatch, name, cause):
    monkeypatch.setenv("CC", name)
    assert_falls_back(cause)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("*-fopenmp*", "unsupported option -fopenmp-simd"),
        ("*-shared*", "cannot find -lm"),
        ("*.o", "in a kernel"),
    ],
)
def test_no_openmp_or_a_failed_compilation(cache, compile_with, arguments, cause):
    compile_with(f'case "$*" in {arguments}) echo "error: {cause}" >&2; exit 1;; esac')
    assert_falls_back(cause)


def test_a_compiler_that_fails_on_the_loops(cache, compile_with):
    compile_with('for word; do case $word in *region.c) grep -q LOOP "$word" && exit 4;; esac; done')
    module, (warning,) = two_loops()
    assert not regions_of(module)
    assert "exit status 4" in warning


def test_a_warning_about_the_cache_hides_no_failure(cache, compile_with):
    cache.touch()
    compile_with('for word; do case $word in *region.c) grep -q LOOP "$word" && exit 4;; esac; done')
    _, (first, second) = two_loops()
    assert "Set FXFUSION_CACHE_DIR" in first and "exit status 4" in second


def test_a_compiler_that_writes_no_library(cache, compile_with):
    compile_with('for word; do case $word in *.so) echo text > "$word"; exit;; esac; done')
    assert_falls_back("cannot be loaded")


def test_a_compiler_that_writes_nothing(cache, compile_with):
    compile_with('case "$*" in *-shared*) exit;; esac')
    assert_falls_back("cannot be loaded")


def test_the_cache_goes_by_source_and_flags(cache, compile_with, tmp_path, monkeypatch):
    compile_with(f'case "$*" in *-shared*) echo >> {shlex.quote(str(tmp_path / "log"))};; esac')

    def compilations(factor):
        (tmp_path / "log").write_text("")
        module, warned = two_loops(factor)
        assert (len(regions_of(module)), warned) == (2, [])
        return len((tmp_path / "log").read_text())

    assert [compilations(2), compilations(2), compilations(3)] == [3, 0, 1]  # the first is an empty region
    monkeypatch.setenv("FXFUSION_CFLAGS", os.environ.get("FXFUSION_CFLAGS", "") + " -O1")
    assert compilations(2) == 3
    assert [each.suffix for each in cache.iterdir()] == [".so"] * 7
    assert cache.stat().st_mode & 0o077 == 0


DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[:4096],
    "one bit": lambda content: content[:5000] + bytes([content[5000] ^ 1]) + content[5001:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_mended(cache, tmp_path, monkeypatch, damage):
    two_loops()
    (tmp_path / "copy").mkdir()  # of which this process has loaded nothing
    for entry in cache.iterdir():
        (tmp_path / "copy" / entry.name).write_bytes(DAMAGE[damage](entry.read_bytes()))
    monkeypatch.setenv("FXFUSION_CACHE_DIR", str(tmp_path / "copy"))
    module, (warning,) = two_loops()
    assert len(regions_of(module)) == 2
    assert "damaged" in warning
    assert two_loops()[1] == []


@pytest.mark.parametrize("obstacle", ["a file", "no permission"])
def test_a_cache_that_cannot_be_written(cache, obstacle):
    cache.touch() if obstacle == "a file" else cache.mkdir(0o500)
    if cache.is_dir() and os.access(cache, os.W_OK):
        pytest.skip("this user may write anywhere")
    module, (warning,) = two_loops()
    assert len(regions_of(module)) == 2
    assert "Set FXFUSION_CACHE_DIR" in warning


def test_past_its_cap_the_cache_loses_what_was_used_longest_ago(cache, monkeypatch):
    two_loops(2)
    kept = set(cache.iterdir())
    two_loops(3)
    (unused,) = set(cache.iterdir()) - kept
    (cache / "notes.so").write_text("not an entry")
    for entry in cache.iterdir():
        os.utime(entry, (1, 1 + (entry == unused)))
    monkeypatch.setattr(libraries, "MAX_CACHE_BYTES", sum(x.stat().st_size for x in cache.iterdir()) + 1000)
    two_loops(2)
    two_loops(4)
    assert {*kept, cache / "notes.so"} < set(cache.iterdir())
    assert not unused.exists()


def test_the_default_cache_is_the_user_s(tmp_path, monkeypatch):
    monkeypatch.delenv("FXFUSION_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert libraries.cache_folder() == tmp_path / ".cache" / "fxfusion"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert libraries.cache_folder() == tmp_path / "other" / "fxfusion"


@pytest.mark.parametrize(
    "look_up",
    [
        lambda x, ids: F.embedding(ids, x),
        lambda x, ids: F.embedding(ids, x)[:1],  # nothing reads the bad row
        lambda x, ids: x.index_select(1, ids),
        lambda x, ids: x.gather(0, ids[None]),
        lambda x, ids: x[ids],
    ],
)
def test_an_index_out_of_range_raises_as_in_eager(look_up):
    model, x = Fn(lambda m, x, ids: look_up(x.sin(), ids) * 2), torch.randn(5, 5)
    module = fxfusion.optimize(model, (x, torch.tensor([0, 4])), target="codegen")
    for index in (5, -6, 2**40, 2**32, -(2**63)):
        ids = torch.tensor([1, index])
        with pytest.raises((IndexError, RuntimeError)) as eager:
            model(x, ids)
        with reruns() as given_up, pytest.raises(eager.type, match=re.escape(str(eager.value))):
            module(x, ids)
        assert given_up
    ids = torch.tensor([4, 2])
    assert difference(model(x, ids), module(x, ids)) is None


REACH = {
    "linear": lambda: case(nn.Sequential(nn.Linear(9, 20), nn.ReLU6()), [4, 9]),
    "conv": lambda: layers(nn.Conv2d(6, 8, 2, 2, 1), nn.ReLU()),
    "narrow groups": lambda: layers(nn.Conv2d(6, 6, 2, groups=3), nn.ReLU()),
    "Winograd": lambda: layers(nn.Conv2d(6, 20, 3, padding=1), nn.ReLU()),
    "inverted residual": lambda: layers(nn.Conv2d(6, 13, 1), nn.ReLU6(), depthwise(13), nn.ReLU()),
    "maximum": lambda: layers(nn.MaxPool2d(3, 2, 1)),
    "average": lambda: layers(nn.AvgPool2d(3, 2, 1)),
    "attention": lambda: attend(9, 9, is_causal=True),
    "one query": lambda: attend(1, 9),
    "rows": lambda: case(
        lambda m, x: (x.softmax(-1), x.amax(0), x.amin(1), x.tanh(), x.clamp(0, 1)), [5, 19]
    ),
    "norms": lambda: case(lambda m, x: (F.layer_norm(x, (19,)), F.rms_norm(x, (19,))), [5, 19]),
}


@pytest.mark.parametrize("name", REACH)
def test_a_nan_or_an_infinity_reaches_what_it_reaches_in_eager(name):
    """Each has a region of its own, since one that gives up takes the others with it."""
    built = Together({name: REACH[name]()})
    for number in (math.nan, math.inf, -math.inf):
        for place in range(len(built.example[0])):
            inputs = copy.deepcopy(built.example)
            (x := inputs[0][place].view(-1))[len(x) // 3] = number
            with as_if_large(2):
                actual = built.module(inputs)
            torch.testing.assert_close(actual, built.model(inputs), equal_nan=True, atol=1e-4, rtol=1e-4)


def pruned(conv):
    """Some weights become negative zeros."""
    conv.weight.data *= torch.rand_like(conv.weight) < 0.7
    return conv


@pytest.mark.parametrize("planar", [False, True])
def test_pools_and_convs_with_added_zeros_need_no_help_with_a_nan(planar):
    cases = {
        "maximum": REACH["maximum"](),
        "pairs": layers(nn.MaxPool2d(2)),
        "conv and maximum": layers(nn.Conv2d(6, 13, 1), nn.MaxPool2d(3, 1)),
        "narrow groups": layers(pruned(nn.Conv2d(6, 6, 2, groups=3)), nn.ReLU()),
        "transposed": layers(pruned(nn.ConvTranspose2d(6, 21, 3, 2))),
        "both": layers(pruned(nn.ConvTranspose2d(6, 3, 3, 2, groups=3))),
    }
    built = Together(cases, planar=planar)
    for number in (math.nan, math.inf, -math.inf):
        inputs = copy.deepcopy(built.example)
        for (x,) in inputs:
            x.view(-1)[::97] = number
        with as_if_large(2), reruns() as given_up:
            actual = built.module(inputs)
        assert not given_up
        torch.testing.assert_close(actual, built.model(inputs), equal_nan=True, atol=1e-4, rtol=1e-4)


def test_no_name_from_the_model_enters_the_source():
    def forward(m, zebra_input):
        return F.gelu(m.zebra_layers["zebra */ #error"](zebra_input) * m.zebra_gain, approximate="tanh")

    model = Fn(
        forward,
        zebra_layers=nn.ModuleDict({"zebra */ #error": nn.Linear(4, 6)}),
        zebra_gain=torch.randn(3, 1),
    )
    shapes = ({0: torch.export.Dim("zebra_batch")},)
    module = fxfusion.optimize(model, x := torch.randn(2, 3, 4), dynamic_shapes=shapes, target="codegen")
    (region,) = regions_of(module)
    assert "tanh_gelu" in region.code.source
    assert not re.search("zebra|test_bad_input|linear", region.code.source)
    assert difference(model(x), module(x)) is None
