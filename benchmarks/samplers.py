"""Compare `tb.sample` with nutpie, NumPyro's NUTS and TFP's windowed NUTS on real posteriors."""

from statistics import geometric_mean, median

from benchmarks import harness, posteriordb

CONTENDERS = ["tfbayes", "nutpie", "numpyro", "tfp"]

METHOD = """\
First result: model building, compilation from empty caches and one call, without imports.
The other columns are medians over {repeats} warm calls, warm-up included. ESS is the smallest bulk
ESS over the reference's parameters, computed outside the timing. A process gets {limit:g} s.

- tfbayes: `tb.sample(target, target_ess=4000)`, in the first call too.
- nutpie: PyMC models under Numba, 4 chains on 2 cores, the better of its two metrics.
- numpyro: a dense metric, 4 chains on a CPU device each, 500 warm-up steps.
- nutpie and numpyro first take 1,000 draws a chain, then as many as give an ESS of about 4,000.
- tfp: under XLA, 4 chains of 300 + 1,000 steps whatever the ESS, since another length compiles
  again. To keep the whole run short it gets one warm call and a third of the time limit."""


def measure(contender, name, options):
    is_tensorflow = contender in ("tfbayes", "tfp")
    return harness.run(
        f"with_{contender}.posterior",
        python=None if is_tensorflow else options.peers_python,
        # These peers keep every core busy with chains, and threads in BLAS would only slow them.
        env=None if is_tensorflow else {"OPENBLAS_NUM_THREADS": "1"},
        limit=options.limit / 3 if contender == "tfp" else options.limit,
        folder=options.folder,
        name=name,
        repeats=1 if contender == "tfp" else options.repeats,
    )


def summarize(records):
    """The figures of the setting with the most effective draws a second, as far as it got."""
    settings = []
    for first in (record for record in records if record["first"]):
        figures = {"setting": first["setting"], "first": first["seconds"]}
        warm = [r for r in records if r["setting"] == first["setting"] and not r["first"]]
        if warm:
            figures |= {
                "warm": median(r["seconds"] for r in warm),
                "ess": median(r["ess"] for r in warm),
                "rate": median(r["ess"] / r["seconds"] for r in warm),
                "cost": median(r["gradients"] / r["ess"] for r in warm),
            }
        calls = [first, *warm]
        misses = sum(not posteriordb.is_close(r["mean_error"], r["sd_ratio"]) for r in calls)
        figures["accurate"] = f"{len(calls) - misses} of {len(calls)}"
        settings.append(figures)
    return max(settings, key=lambda figures: figures.get("rate", 0), default={})


def against_nutpie(results, contender, key):
    """The geometric mean of the ratios to nutpie, over the posteriors that both finished."""
    ratios = [
        row[contender][key] / row["nutpie"][key]
        for row in results.values()
        if key in row[contender] and key in row["nutpie"]
    ]
    return f"{geometric_mean(ratios):.3g}× ({len(ratios)} of {len(results)})" if ratios else None


def main():
    parser = harness.command_line(__doc__, repeats=3, limit=150, peers=True)
    posteriordb.add_arguments(parser)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    options = parser.parse_args()

    results = {name: {} for name in options.only}
    for name, row in results.items():
        for contender in options.contenders:
            outcome = measure(contender, name, options)
            row[contender] = summarize(outcome.records) | vars(outcome)
            harness.save("samplers", results)

    columns = {
        "setting": "Setting",
        "first": "First result (s)",
        "warm": "Warm (s)",
        "ess": "ESS",
        "rate": "ESS a second",
        "cost": "Gradients per effective draw",
        "accurate": "Calls that match the reference",
        "error": "Stopped early",
    }
    print(METHOD.format(repeats=options.repeats, limit=options.limit))
    harness.print_table(
        ["Posterior", "Sampler", *columns.values()],
        [[name, c, *map(row[c].get, columns)] for name, row in results.items() for c in row],
    )
    if "nutpie" in options.contenders:
        keys = ["rate", "first", "cost"]
        others = [contender for contender in options.contenders if contender != "nutpie"]
        harness.print_table(
            ["Geometric mean against nutpie", *map(columns.get, keys)],
            [[c, *(against_nutpie(results, c, key) for key in keys)] for c in others],
        )


if __name__ == "__main__":
    main()
