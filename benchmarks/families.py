"""Time a first result for hurdles, survival, curves, gaps and the horseshoe, beside stanli."""

import numpy as np

from benchmarks import harness
from benchmarks.family_cases import SMALL, SPARSE
from benchmarks.first_calls import print_times, quickest


def small(options):
    jobs = {"families.first_call": None, "with_stanli.family": options.peers_python}
    rows = [[k, *(quickest(job, options, at, name=k) for job, at in jobs.items())] for k in SMALL]
    print_times(["stanli"], rows)


def sparse(options):
    """The two are compared on the 20 coefficients whose means we find largest."""
    rows = []
    for name in SPARSE:
        [ours] = harness.run("families.sparse", limit=900, name=name).records
        rows.append([name, ours["seconds"], ours["ess"], ours["ok"]])
        job = {"python": options.peers_python, "limit": 1800, "name": name}
        for theirs in harness.run("with_stanli.sparse", draws=options.draws, **job).records:
            top = np.argsort(-np.abs(ours["means"]))[:20]
            gaps = np.abs(np.subtract(ours["means"], theirs["means"])) / ours["sds"]
            rows[-1] += [*map(theirs.get, ("seconds", "ess", "divergent")), gaps[top].max()]
    header = ["Family", "Seconds", "ESS", "Passed", "stanli's seconds", "ESS", "Divergent"]
    harness.print_table([*header, "Largest gap in sds"], rows)


def main():
    parser = harness.command_line(__doc__, repeats=0, limit=60, peers=True)
    parser.add_argument("--parts", nargs="+", default=["small", "sparse"])
    parser.add_argument("--draws", type=int, default=1000, help="a chain, for stanli's horseshoe")
    options = parser.parse_args()
    for part in options.parts:
        {"small": small, "sparse": sparse}[part](options)


if __name__ == "__main__":
    main()
