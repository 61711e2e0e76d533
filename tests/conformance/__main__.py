"""Runs PyTorch's operator samples through capture and the targets, and compares each with eager.

\b
python -m tests.conformance                       # a seeded slice
python -m tests.conformance --whole
python -m tests.conformance --whole pool add      # the ops whose names match one of these expressions
python -m tests.conformance --whole --target inductor --share 0.1
"""

import logging
import math
import os
import re
import sys
import warnings
from dataclasses import replace

import click
import torch
from tqdm import tqdm

from fxfusion.driver import runner  # noqa: F401 (it registers the built-in targets)
from fxfusion.pipeline.loading import load_configured_passes
from fxfusion.pipeline.target_registry import registered_targets

from .cases import cases_of, operators, some
from .coverage import GENERATED, called_by
from .own_samples import OWN_SAMPLES
from .tally import Tally
from .workers import judge_in_children

SLICE_OPS, SLICE_SAMPLES = 30, 3
# A dynamic sample costs ten times as much as a static one. Of each op, so many in float32, and a quarter in int64.
DYNAMIC_SAMPLES, DYNAMIC_SAMPLES_IF_REWRITTEN = 3, 16
STATIC_BATCH, DYNAMIC_BATCH = 32, 8


def _default_targets():
    """Those that build one result, but for Inductor, which takes a hundred times as long as the rest."""
    load_configured_passes()
    return [
        name
        for name, info in registered_targets().items()
        if name not in ("auto", "inductor") and not info.missing_packages
    ]


def _dynamic(cases, count, seed):
    chosen = []
    for dtype, most in ((torch.float32, count), (torch.int64, count // 4), (torch.bool, count // 16)):
        fitting = [case for case in cases if case.dtype == dtype and any(x.ndim for x in case.tensors)]
        chosen += some(fitting, most, seed, "dynamic")
    return [replace(case, dynamic=True) for case in chosen]


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--whole", is_flag=True, help="Every op and every sample, in place of a slice.")
@click.option("--target", "targets", multiple=True, help="Any registered target. Can be repeated.")
@click.option(
    "--share",
    type=click.FloatRange(0, 1, min_open=True),
    default=1.0,
    help="A seeded share of op_db's samples.",
)
@click.option("--most", type=click.IntRange(1), help="At most so many samples of an op in float32.")
@click.option(
    "--generated", is_flag=True, help="Only the ops whose samples call one that codegen has a form for."
)
@click.option(
    "--halves", is_flag=True, help="Samples in 16 bits, which are also compared with their float32 run."
)
@click.option("--seed", default=0)
def main(names, whole, targets, share, most, generated, halves, seed):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)  # export logs each failure that it also raises
    targets = list(targets) or _default_targets()
    ops = [op for op in operators() if not names or any(re.search(name, op) for name in names)]
    if not ops:
        raise click.UsageError(f"No op is named like {' or '.join(names)}")
    if not whole and not names:
        ops = [*some([op for op in ops if op not in OWN_SAMPLES], SLICE_OPS, seed), *OWN_SAMPLES]
    most = most or (None if whole else SLICE_SAMPLES)
    by_op = {op: cases_of(op, seed, most, halves) for op in ops}
    if generated:
        by_op = {op: cases for op, cases in by_op.items() if called_by(cases) & GENERATED.keys()}
        ops = [*by_op]

    def run(cases, batch_size):
        theirs = [case for case in cases if case.op not in OWN_SAMPLES]
        cases = [
            *some(theirs, math.ceil(share * len(theirs)), seed),
            *(case for case in cases if case.op in OWN_SAMPLES),
        ]
        with tqdm(total=len(cases), disable=None, leave=False) as bar:

            def progress(count, found):
                bar.update(count)
                for failure in found.failures:
                    bar.write(failure)
                sys.stdout.flush()

            return judge_in_children(cases, targets, batch_size, progress)

    tally = Tally()
    tally.add(run([case for cases in by_op.values() for case in cases], STATIC_BATCH))
    few, many = (1, most) if most else (DYNAMIC_SAMPLES, DYNAMIC_SAMPLES_IF_REWRITTEN)
    counts = {op: many if op in tally.rewritten else few for op in ops}
    tally.add(run([case for op in ops for case in _dynamic(by_op[op], counts[op], seed)], DYNAMIC_BATCH))
    with_samples = sum(map(bool, by_op.values()))
    click.echo(f"\n{with_samples} ops. Eager has no answer for {tally.without_answer} samples.\n")
    click.echo(tally.table(targets))
    for target, overloads in tally.overloads.items():
        click.echo(f"The regions of {target} held {len(overloads)} distinct overloads.")
    sys.exit(1 if tally.failures else 0)


if __name__ == "__main__":
    main()
