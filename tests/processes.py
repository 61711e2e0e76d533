"""New processes that have imported torch already, which takes longer than most of what a test asks of them.

They have not imported fxfusion, so this module must not either.
"""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

WITH_TORCH = multiprocessing.get_context("forkserver")
WITH_TORCH.set_forkserver_preload(["torch", "torch._dynamo"])


def python(*arguments, cwd=".", timeout=900):
    """As the command does, runs ``-c code``, ``-m module`` or a file. Gives its status and what it printed."""
    arguments = [*map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("stdout", "stderr")]
        child = WITH_TORCH.Process(target=_run, args=(arguments, cwd, streams))
        child.start()
        child.join(timeout)
        child.kill()
        child.join()
        return CompletedProcess(arguments, child.exitcode, *(stream.read_text() for stream in streams))


def _run(arguments, cwd, streams):
    for number, stream in enumerate(streams, 1):
        os.dup2(os.open(stream, os.O_WRONLY | os.O_CREAT), number)
    os.chdir(cwd)
    gc.freeze()
    first = arguments[0]
    sys.argv = arguments[1:] if first in ("-c", "-m") else arguments
    if first == "-c":
        exec(arguments[1], {"__name__": "__main__"})
    elif first == "-m":
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        runpy.run_path(first, run_name="__main__")
