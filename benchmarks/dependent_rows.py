"""Time a first result on rows that depend on one another, beside TFP, statsmodels and stanli."""

from benchmarks import harness

SERIES = ("Nile", "Seatbelts", "AirPassengers")
OTHERS = ("AirPassengers by time_series", "Births, a tenth", "Births", "Ovary", "topo")
PEERS = {
    "TFP's HMC": "with_sts.hmc",
    "TFP's VI": "with_sts.variational",
    "statsmodels": "with_statsmodels.series",
    "stanli": "with_stanli.series",
}


def first(job, options, **arguments):
    python = options.peers_python if "stanli" in job else None
    return next(iter(harness.run(job, python=python, limit=options.limit, **arguments).records), {})


def main():
    parser = harness.command_line(__doc__, repeats=0, limit=150, peers=True)
    parser.add_argument("--parts", nargs="+", default=["tfbayes", "peers"])
    parser.add_argument("--posteriordb", help="a clone of stan-dev/posteriordb")
    options, rows = parser.parse_args(), []
    names = [*SERIES, *OTHERS, "topo by joint_model", *["New York"] * bool(options.posteriordb)]
    for name in names if "tfbayes" in options.parts else ():
        own = first("dependent_rows.fit", options, name=name, folder=options.posteriordb)
        rows.append([name, *map(own.get, ("seconds", "ess", "ok", "megabytes", "means"))])
    harness.print_table(["Model", "Seconds", "ESS", "Passed", "MB", "Means"], rows)
    rows = []
    for name in SERIES if "peers" in options.parts else ():
        found = [first(job, options, name=name) for job in PEERS.values()]
        rows.append([name, *(k.get(key) for k in found for key in ("seconds", "ess"))])
    harness.print_table(["Model", *(f"{k}, {unit}" for k in PEERS for unit in ("s", "ESS"))], rows)


if __name__ == "__main__":
    main()
