"""Print the calibration tables: `python -m benchmarks.calibration`."""

import argparse
import sys

import numpy as np

from benchmarks.calibration import formulas, outcomes, ranks
from benchmarks.harness import print_table


def report_ranks(found):
    rows, passed = [], True
    for model, sampler, p_value in found:
        uniform = p_value > ranks.FALSE_FAILURE_RATE
        passed &= uniform != sampler.startswith("broken")
        rows.append([model, sampler, f"{p_value:.2g}", "uniform" if uniform else "not uniform"])
        print(*rows[-1], flush=True)
    print_table(["Model", "Sampler", "Corrected p", "Ranks"], rows)
    return passed


def report_outcomes(options):
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    counts = outcomes.run(seeds, options.only, options.methods)
    for heading, position in (("Target", 0), ("Method", 2)):
        totals = {}
        for key, count in counts.items():
            totals[key[position]] = totals.get(key[position], 0) + count
        rows = [[name, *map(str, total)] for name, total in totals.items()]
        print_table([heading, *outcomes.OUTCOMES], rows)
    easy = sum((count for key, count in counts.items() if key[1]), np.zeros(4, int))
    print(f"False alarms on the easy targets: {easy[1]} of {easy.sum()}")
    print(f"Wrong and not flagged: {sum(count[3] for count in counts.values())}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["ranks", "terms", "families", "outcomes"])
    parser.add_argument("--data-sets", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--only", nargs="+", help="names of targets")
    parser.add_argument("--methods", nargs="+")
    options = parser.parse_args()
    if "outcomes" in options.parts:
        report_outcomes(options)
    parts = {"ranks": ranks.run, "terms": formulas.terms, "families": formulas.families}
    for name, run in parts.items():
        if name in options.parts and not report_ranks(run(options.data_sets)):
            sys.exit("A sampler's ranks are not uniform, or the broken one's are.")


if __name__ == "__main__":
    main()
