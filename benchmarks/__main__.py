"""Runs the workloads beside the peers, and replaces their rows in benchmarks/results.json.

Exits with 1 if ours does not run, its result is in doubt, or a floor is missed or cannot be
measured.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import jax

import jax_cudnn_fmha as fmha
from benchmarks import results, selection, verdicts
from benchmarks.contenders import CONTENDERS
from benchmarks.measuring import measure, prepare
from benchmarks.neighbours import with_neighbours
from benchmarks.report import report
from benchmarks.workloads import OURS, WORKLOADS
from jax_cudnn_fmha._backends.cudnn import library

NAMED = {workload.name: workload for workload in with_neighbours(WORKLOADS)}


def _parser() -> argparse.ArgumentParser:
    peers = [name for name in CONTENDERS if name != OURS]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=NAMED,
        default=[workload.name for workload in WORKLOADS],
        metavar="NAME",
        help="such as llama, or its neighbours llama/shorter and llama/half-heads; default: all",
    )
    parser.add_argument("--peers", nargs="*", choices=peers, help="default: by workload")
    parser.add_argument(
        "--neighbours",
        action="store_true",
        help="also run each at 5/8 of the length with twice the batch, and at half the heads",
    )
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--profile", action="store_true", help="also list the time of each kernel")
    parser.add_argument("--json", type=Path, help="write the rows to this file instead")
    return parser


def _cudnn_version() -> str | None:
    try:
        return library.version_text(library.find("cuda").target.version)
    except fmha.UnsupportedError:
        return None


def _earlier_rows(path: Path | None) -> dict[str, results.Row]:
    """Any other file is overwritten whatever it holds, but a damaged record needs mending."""
    try:
        return results.load(path) if path else {}
    except ValueError:
        if path == results.CHECKED_IN.resolve():
            raise
        return {}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    on_gpu, checked_in = jax.default_backend() != "cpu", results.CHECKED_IN.resolve()
    path = arguments.json.resolve() if arguments.json else checked_in if on_gpu else None
    if path == checked_in and not on_gpu:
        parser.error(f"{path} takes only results from a GPU")
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1; got {arguments.rounds}")
    if path and not path.parent.is_dir():
        parser.error(f"the folder {path.parent} does not exist")
    rows = _earlier_rows(path)

    card, cudnn = jax.devices()[0].device_kind, _cudnn_version()
    print(f"{card}, jax {jax.__version__}, cuDNN {cudnn}")
    if not on_gpu:
        print("There is no GPU: the workloads are shrunk, and the floors do not apply.")
    workloads = [NAMED[name] for name in arguments.workloads]
    workloads = with_neighbours(workloads) if arguments.neighbours else workloads
    workloads = workloads if on_gpu else [workload.shrunk(64) for workload in workloads]
    start, failed = time.perf_counter(), []
    prepared = prepare({w: selection.contenders(w, arguments.peers) for w in workloads})
    print(f"Compiled in {time.perf_counter() - start:.0f} s.", flush=True)
    for workload, programs in prepared.items():
        if arguments.peers is None:
            programs = selection.without_twin(programs)
        measured = measure(workload, programs, arguments.rounds, arguments.profile)
        row = results.Row(card, jax.__version__, cudnn, arguments.rounds, measured)
        rows[workload.name] = row
        # After each row, so that an interrupted run keeps what it has measured.
        if path:
            results.save(path, rows)
        print(report(workload, row, with_floors=on_gpu), flush=True)
        if not verdicts.passes(workload, row, with_floors=on_gpu):
            failed.append(workload.name)
    print(f"\nTook {time.perf_counter() - start:.0f} s.")
    if failed:
        print(f"Failed: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
