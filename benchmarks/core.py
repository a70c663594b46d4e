"""Compare Metropolis, VI and rejection sampling with their peers on the worked example."""

from benchmarks import harness, problems

WALKS = {"TFP under XLA": "with_tfp.metropolis", "BlackJAX": "with_jax.metropolis"}

# A job's title, its sizes, tfbayes's function and the peers'.
JOBS = [
    ("Metropolis, 4 × 10⁶", {"num_chains": 4, "num_draws": 10**6}, "metropolis", WALKS),
    ("Metropolis, 1,024 × 4,000", {"num_chains": 1024, "num_draws": 4000}, "metropolis", WALKS),
    ("VI, 200,000 steps", {"num_steps": 200_000}, "vi", {"NumPyro SVI": "with_jax.vi"}),
    (
        "Rejection, 4 × 10⁶",
        {"num_draws": 4 * 10**6},
        "rejection",
        {"NumPy": "with_numpy.rejection", "NumPy, tuned": "with_numpy.tuned_rejection"},
    ),
]

METHOD = f"""\
Whole calls, with the draws on the host at the end. The first includes compilation, not imports.
All run in float32 but plain NumPy, which evaluates the same log density in float64; tuned NumPy
uses the density ratio simplified by hand. Speed-up is the peer's warm time over tfbayes's.
The exact mean and variance are {problems.MEAN} and {problems.VARIANCE}; \
the best Gaussian's are 0.517 and 0.768."""


def main():
    parser = harness.command_line(__doc__, repeats=9, limit=120, peers=True)
    parser.add_argument("--only", nargs="+", choices=["metropolis", "vi", "rejection"])
    options = parser.parse_args()

    rows, results = [], {}
    for title, sizes, method, peers in JOBS:
        if options.only and method not in options.only:
            continue
        figures = results[title] = {}
        for contender, job in ({"tfbayes": f"with_tfbayes.{method}"} | peers).items():
            python = options.peers_python if job.startswith("with_jax") else None
            outcome = harness.run(
                job, python=python, limit=options.limit, repeats=options.repeats, **sizes
            )
            if outcome.error:
                rows.append([title, contender, outcome.error])
                continue
            record = figures[contender] = outcome.records[0]
            ours = figures.get("tfbayes")
            speedup = f"{record['warm'] / ours['warm']:.2f}×" if ours else None
            cells = map(record.get, ["first", "warm", "mean", "variance"])
            rows.append([title, contender, *cells, speedup])

    harness.save("core", results)
    print(METHOD)
    header = ["Job", "Contender", "First (s)", "Warm (s)", "Mean", "Variance", "Speed-up"]
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
