"""Time a first result, from a new model in a new process, beside the quickest Stans."""

from argparse import Namespace
from functools import partial
from statistics import geometric_mean

from benchmarks import harness, posteriordb, samplers
from benchmarks.formula_cases import CASES

TARGET_ESS = 1000
PARTS = ("formulas", "refits", "posteriors", "hierarchies", "later", "centred", "scale", "memory")


def quickest(job, options, python=None, **arguments):
    """The least seconds among a job's settings. None if there is none, or if a verdict failed."""
    outcome = harness.run(
        job, python=python, limit=options.limit, target_ess=TARGET_ESS, **arguments
    )
    return min((k["seconds"] for k in outcome.records if k.get("ok", True)), default=None)


def print_times(peers, rows):
    """Each row has a name, our seconds and then the peers'."""
    for row in rows:
        row += [row[1] / theirs if row[1] and theirs else None for theirs in row[2:]]
    ratios = ([*filter(None, each)] for each in [*zip(*rows, strict=True)][2 + len(peers) :])
    means = [geometric_mean(each) if each else None for each in ratios]
    header = ["Model", "tfbayes (s)", *peers, *(f"Over {each}" for each in peers)]
    harness.print_table(header, [*rows, ["Geometric mean", *[None] * (1 + len(peers)), *means]])


def formulas(options):
    jobs = {"first_calls": None, "with_stanli": options.peers_python, "with_rstanarm": None}
    rows = [
        [name, *(quickest(f"{job}.formula", options, k, name=name) for job, k in jobs.items())]
        for name in CASES
    ]
    print_times(["stanli", "rstanarm"], rows)


def posteriors(options, names):
    rows = []
    for name in names:
        which = {"folder": options.posteriordb, "name": name}
        ours = quickest("first_calls.posterior", options, **which)
        rows.append(
            [name, ours, quickest("with_stanli.posterior", options, options.peers_python, **which)]
        )
        if options.release:
            rows[-1].append(
                quickest("first_calls.posterior", options, source=options.release, **which)
            )
    print_times(["stanli", "the release"][: 1 + bool(options.release)], rows)


def later_calls(options):
    settings = {"By default": {}, "jit_compile=True": {"jit_compile": True}}
    settings |= {"The release": {"source": options.release}} if options.release else {}
    job = partial(harness.run, "first_calls.later_calls", folder=options.posteriordb)
    rows = [
        [name, *(job(name=name, **each).records[0]["rate"] for each in settings.values())]
        for name in ("eight_schools", "kidiq", "low_dim_gauss_mix", "pilots")
    ]
    harness.print_table(["ESS a second", *settings], rows)


def centred(options):
    """The warm ESS a second, measured as `samplers` does."""
    settings = Namespace(**vars(options) | {"folder": options.posteriordb, "repeats": 3})
    rows = []
    for name in posteriordb.CENTRED:
        both = [samplers.measure(each, name, settings).records for each in ("tfbayes", "nutpie")]
        ours, theirs = (samplers.summarize(each, both[1]) for each in both)
        rates = ours.get("rate"), theirs.get("rate")
        rows.append(
            [name, *rates, rates[0] / rates[1] if all(rates) else None, ours.get("accurate")]
        )
    header = ["ESS a second", "tfbayes", "nutpie", "Over nutpie", "Calls that match and pass"]
    harness.print_table(header, rows)


def print_jobs(options, *jobs):
    rows = []
    for title, job, arguments in jobs:
        outcome = harness.run(job, limit=10 * options.limit, **arguments)
        rows += [[k.get("job", title), k["seconds"], k.get("ok")] for k in outcome.records]
    harness.print_table(["Job", "Seconds", "Passed"], rows)


def main():
    parser = harness.command_line(__doc__, repeats=0, limit=60, peers=True)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--posteriordb", help="a clone of stan-dev/posteriordb")
    parser.add_argument("--release", help="a checkout of an earlier release, to time as well")
    options = parser.parse_args()
    if "formulas" in options.parts:
        formulas(options)
    if "refits" in options.parts:
        print_jobs(options, (None, "first_calls.refits", {"target_ess": TARGET_ESS}))
    for part, names in (
        ("posteriors", posteriordb.POSTERIORS),
        ("hierarchies", posteriordb.HIERARCHIES),
    ):
        if part in options.parts and options.posteriordb:
            posteriors(options, names)
    if "later" in options.parts and options.posteriordb:
        later_calls(options)
    if "centred" in options.parts and options.posteriordb:
        centred(options)
    if "scale" in options.parts:
        print_jobs(
            options,
            *(
                (f"InstEval, {how}", "with_formulas.insteval", {"how": how})
                for how in ("by formula", "Laplace")
            ),
            *(
                (f"fit_laplace, {k:,} groups", "laplace_growth.laplace_growth", {"groups": k})
                for k in (2000, 20_000)
            ),
            (None, "first_calls.loo", {"num_rows": 100_000}),
            ("Ten folds of epil", "answers.ten_folds", {}),
        )
    if "memory" in options.parts:
        [found] = harness.run("first_calls.dropped_models", limit=600, count=200).records
        print(f"200 dropped models leave {found['megabytes']:.0f} MB more than the first 10.")


if __name__ == "__main__":
    main()
