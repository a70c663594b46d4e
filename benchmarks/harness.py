"""Run a job in a fresh process, time calls, and print tables. Standard library only."""

import argparse
import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Outcome:
    """The records that a job yielded, and why it stopped early, if it did."""

    records: list[dict]
    error: str | None


def run(job, *, python=None, limit=120, env=None, cores=None, **arguments):
    """Run the generator `module.function` of `benchmarks.jobs` for at most `limit` seconds."""
    with tempfile.TemporaryDirectory() as scratch:
        records = Path(scratch, "records")
        records.touch()
        request = json.dumps([job, arguments, cores, str(records)])
        # An empty folder for the caches, so that no compiled code is left from an earlier run.
        caches = {
            "PYTENSOR_FLAGS": f"base_compiledir={scratch},cxx=",  # nutpie needs no C++ build
            "NUMBA_CACHE_DIR": scratch,
            "JAX_ENABLE_COMPILATION_CACHE": "false",
        }
        try:
            subprocess.run(
                [python or sys.executable, "-m", "benchmarks.harness", request],
                cwd=ROOT,
                env=os.environ | caches | (env or {}),
                timeout=limit,
                capture_output=True,
                text=True,
                check=True,
            )
            error = None
        except subprocess.TimeoutExpired:
            error = f"timed out at {limit:g} s"
        except subprocess.CalledProcessError as failure:
            print(failure.stderr[-3000:], file=sys.stderr)
            error = f"failed with status {failure.returncode}"
        except FileNotFoundError:
            error = f"failed: no interpreter at {python}"
        print(f"{job} {arguments.get('name', '')}: {error or 'done'}", file=sys.stderr)
        return Outcome([json.loads(line) for line in records.read_text().splitlines()], error)


def _serve(job, arguments, cores, records):
    """The child's side of `run`. Each record is written at once, so that it survives a timeout."""
    if cores:
        os.sched_setaffinity(0, cores)
    module, function = job.rsplit(".", 1)
    generate = getattr(importlib.import_module(f"benchmarks.jobs.{module}"), function)
    with open(records, "w") as file:
        for record in generate(**arguments):
            print(json.dumps(record, default=float), file=file, flush=True)


def timed(function, *arguments):
    """Return a call's seconds and its result."""
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def first_and_warm(call, repeats):
    """Time `call(seed)` once cold and then warm. Return the times and the last result."""
    first, result = timed(call, 0)
    warm = []
    for seed in range(1, repeats + 1):
        seconds, result = timed(call, seed)
        warm.append(seconds)
    return {"first": first, "warm": statistics.median(warm)}, result


def command_line(description, *, repeats, limit, peers=False):
    """A parser with the options that the speed benchmarks share."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--repeats", type=int, default=repeats, help="warm calls to time")
    parser.add_argument("--limit", type=float, default=limit, help="seconds for each process")
    if peers:
        parser.add_argument(
            "--peers-python",
            type=os.path.abspath,
            default=str(ROOT / ".venv-peers/bin/python"),
            help="an interpreter with nutpie, PyMC, NumPyro and BlackJAX",
        )
    return parser


def print_table(header, rows):
    """Print a Markdown table. None, and the cells that a short row lacks, show as a dash."""

    def cell(value):
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return "–" if value is None else str(value)

    print()
    for row in [header, ["---"] * len(header), *rows]:
        padded = [*row, *[None] * (len(header) - len(row))]
        print("| " + " | ".join(map(cell, padded)) + " |")
    print(flush=True)


def save(name, results):
    """Write `results` to `benchmarks/out/NAME.json`."""
    path = ROOT / "benchmarks" / "out" / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(results, indent=1, default=vars))


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
