"""Times the first answer of ``accelerate(model).generate()``: ``python -m benchmarks.first_answer [CHECKOUT]...``.

This checkout takes turns with the others, each time in a new process with an empty cache of compiled code.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
from tabulate import tabulate

HERE = Path(__file__).parent.parent
# It runs in a checkout's folder, and so imports that one's package.
PROGRAM = """
import json, sys, time, transformers, fxfusion
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[2])
prompt = transformers.AutoTokenizer.from_pretrained(sys.argv[1])("The capital of France is", return_tensors="pt")
times = [time.perf_counter()]
fast = fxfusion.accelerate(model, progress=False)
for _ in range(2):
    fast.generate(**prompt, min_new_tokens=16, max_new_tokens=16, do_sample=False)
    times.append(time.perf_counter())
print(json.dumps([times[1] - times[0], times[2] - times[1]]))
"""


def _answers(checkout: Path, model: str, dtype: str) -> Any:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"FXFUSION_CACHE_DIR": cache}
        command = [sys.executable, "-c", PROGRAM, model, dtype]
        return json.loads(subprocess.check_output(command, cwd=checkout, env=environment))


@click.command(help=__doc__)
@click.argument("checkouts", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--dtype", default="auto", help="By default, the model stays as it loads.")
@click.option("--rounds", default=5)
def main(checkouts: tuple[Path, ...], model: str, dtype: str, rounds: int) -> None:
    folders = [HERE, *checkouts]
    # The first round fills the caches of files and of bytecode.
    _, *turns = ([_answers(folder, model, dtype) for folder in folders] for _ in range(rounds + 1))
    rows = [
        {
            "checkout": folder.name,
            "first answer s": statistics.median(turn[place][0] for turn in turns),
            "second answer s": statistics.median(turn[place][1] for turn in turns),
            "this one's first answer over its": statistics.median(
                turn[0][0] / turn[place][0] for turn in turns
            ),
        }
        for place, folder in enumerate(folders)
    ]
    click.echo(tabulate(rows, headers="keys", floatfmt=".3g"))


if __name__ == "__main__":
    main()
