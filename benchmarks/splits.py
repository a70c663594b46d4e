"""The jobs that replicas share, and how their runs on one and on several are compared."""

import tempfile
from functools import partial

import numpy as np

from benchmarks import harness

ROWS, PARAMETERS, NUM_CHAINS = 2_000_000, 20, 8
_SAMPLING = {
    "parameters": PARAMETERS,
    "num_chains": NUM_CHAINS,
    "num_warmup": 100,
    "num_draws": 400,
}
JOBS = {
    "rows": ("by_rows", _SAMPLING),
    "laplace": ("laplace", {"curvature_rows": None}),
    "laplace-more-rows": ("laplace", {"curvature_rows": 5000}),
    "chains": (
        "by_chains",
        {"rows": 20_000, "parameters": 20, "num_chains": 16, "num_warmup": 200, "num_draws": 500},
    ),
}
# The run by rows is long enough to time once.
_REPEATED = ("laplace", "chains")
# Convolutions need oneDNN, which slows the rest.
WITH_ONEDNN = {"TF_ENABLE_ONEDNN_OPTS": "1"}


def add_options(parser, rounds):
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=rounds, help="pairs of runs for each job")


def compare(launch, names, options):
    """`launch(job, is_shared, env=, **arguments)` gives the outcome of each process.

    Returns each job's rounds. A round is the outcomes alone, and those when shared.
    """
    with tempfile.TemporaryDirectory() as folder:
        if "rows" in names:
            harness.run("sharing.write_rows", folder=folder, rows=ROWS, parameters=PARAMETERS)
        if any(name.startswith("laplace") for name in names):
            harness.run("sharing.write_images", env=WITH_ONEDNN, limit=options.limit, folder=folder)
        results = {}
        for name in names:
            job, arguments = JOBS[name]
            arguments = arguments | {"repeats": options.repeats if name in _REPEATED else 1}
            arguments |= {} if name == "chains" else {"folder": folder}
            env = WITH_ONEDNN if job == "laplace" else {}
            run = partial(launch, f"sharing.{job}", env=env, **arguments)
            results[name] = [_round(run, index) for index in range(options.rounds)]
    header = ["Job", "First, one (s)", "First, shared (s)", "Warm, one (s)", "Warm, shared (s)"]
    rows = [[name, *_figures(rounds)] for name, rounds in results.items()]
    harness.print_table([*header, "Speed-up, first", "Speed-up, warm", "Checks"], rows)
    return results


def _round(run, index):
    """The order alternates, since a machine's speed drifts by more than sharing costs."""
    found = {is_shared: run(is_shared) for is_shared in (index % 2 == 1, index % 2 == 0)}
    return found[False], found[True]


def errors(rounds):
    return [each.error for alone, shared in rounds for each in (*alone, *shared) if each.error]


def seconds(rounds, kind):
    """Of the slowest process, as [round, alone or shared]."""
    return np.array([[max(k.records[0][kind] for k in side) for side in pair] for pair in rounds])


def _figures(rounds):
    if found := errors(rounds):
        return found[:1]
    times = [seconds(rounds, kind) for kind in ("first", "warm")]
    ratios = [each[:, 0] / each[:, 1] for each in times]
    (alone,), shared = rounds[-1]  # Every round has the same seeds.
    return [
        *np.median(times, 1).ravel(),
        *(f"{np.median(k):.2f}× ({k.min():.2f} to {k.max():.2f})" for k in ratios),
        "; ".join(_checks(alone.records[0], [each.records[0] for each in shared])),
    ]


def _checks(one, shared):
    many = shared[0]
    if "predictions" in one:
        gap = np.abs(np.subtract(one["predictions"], many["predictions"])).max()
        yield f"probabilities differ by at most {gap:.1e}"
        return
    gaps = np.abs(np.subtract(one["mean"], many["mean"]))
    errors = np.max(gaps / np.hypot(one["mcse_mean"], many["mcse_mean"]))
    spreads = np.abs(np.log(np.divide(one["sd"], many["sd"]))).max()
    yield f"means differ by at most {errors:.1f} Monte Carlo errors, and sds by {spreads:.0%}"
    yield f"{one['gradients']:,} and {many['gradients']:,} gradients"
    yield f"verdicts {one['verdict'] or 'ok'} and {many['verdict'] or 'ok'}"
    if "held" in one:
        held, peak = (max(each[kind] for each in shared) for kind in ("held", "peak"))
        yield f"rows held by a process: {one['held']:.0f} and {held:.0f} MB"
        yield f"its peak: {one['peak']:,.0f} and {peak:,.0f} MB"
