"""A forked child can build and run, whatever threads, locks and files its parent had."""

import os

import pytest
from processes import python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PRELUDE = """
import copy, gc, os, signal, sys, threading, time, warnings
import torch, fxfusion
torch.set_num_threads(2)
torch.set_grad_enabled(False)

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(120)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, "the child failed or hung"

class Model(torch.nn.Module):  # too small for eager to start OpenMP's threads
    def forward(self, x):
        for _ in range(4):
            x = (x * x + 1).abs() / 3
        return x

model, x = Model().eval(), torch.rand(128, 128)

def check(module):
    torch.testing.assert_close(module(x), model(x))
"""


def run(code):
    done = python("-c", PRELUDE + code)
    assert done.returncode == 0, done.stderr


def test_after_a_region_has_started_threads():
    run("""
fast = fxfusion.optimize(model, x, target="codegen")
check(fast)
for _ in range(2):
    in_child(lambda: (check(fast), torch.ones(1 << 20).sin(), in_child(lambda: check(fast))))
    check(fast)
assert torch.get_num_threads() == 2
""")


def test_onnx_runtime_keeps_the_float_mode_and_children_can_run_copy_and_drop_it():
    pytest.importorskip("onnxruntime")
    run("""
flushes = torch.set_flush_denormal(True)
held = [fxfusion.optimize(model, x, target="onnxruntime")]
assert (repr(sys.float_info.min / 2) == "0.0") == flushes
time.sleep(1)  # its threads go to sleep
for _ in range(2):
    in_child(lambda: (check(held[0]), check(copy.deepcopy(held[0])), held.clear(), gc.collect(), gc.collect()))
check(copy.deepcopy(held[0]))
""")


def test_while_another_thread_traces():
    run("""
tracing = threading.Event()

class Slow(Model):
    def forward(self, x):
        if torch.compiler.is_exporting():
            tracing.set()
            time.sleep(0.3)
        return super().forward(x)

builder = threading.Thread(target=fxfusion.optimize, args=(Slow().eval(), x), kwargs={"target": "portable"})
builder.start()
assert tracing.wait(120)
in_child(lambda: check(fxfusion.optimize(model, x, target="portable")))
builder.join()
""")


def test_while_another_thread_compiles_a_kernel(tmp_path):
    run(f"""
from fxfusion.targets.codegen.runtime import compiler

os.environ["FXFUSION_CACHE_DIR"] = {str(tmp_path)!r}
parent, forked, library = os.getpid(), threading.Event(), compiler.Compiler._library
compiler.Compiler._library = lambda *given: (os.getpid() != parent or forked.wait()) and library(*given)
pending = compiler.system_compiler().kernels(["attention"], warnings.warn)
try:
    in_child(lambda: compiler.system_compiler().kernels(["attention"], warnings.warn)())
finally:
    forked.set()
assert any(pending())
""")


def test_a_child_that_exits_leaves_its_parent_s_temporary_folder():
    run("""
from fxfusion.support.temporary import temporary_folder

with temporary_folder() as folder:
    if child := os.fork():
        os.waitpid(child, 0)
        assert folder.exists()
if not child:
    os._exit(0)
assert not folder.exists()
""")
