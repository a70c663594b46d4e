"""Every method with its defaults on every known target, sorted into four outcomes.

A result is right if every mean is within 0.2 sd of the exact one, and every sd within 20%.
"""

import collections
import time
import warnings

import numpy as np

import tfbayes as tb
from benchmarks.calibration.targets import TARGETS

MAX_MEAN_ERROR = MAX_SD_ERROR = 0.2
OUTCOMES = ("right", "right but flagged", "wrong and flagged or refused", "wrong and not flagged")
TAKE_PROPOSALS = (tb.rejection_sample, tb.importance_sample, tb.smc_sample)
METHODS = (*TAKE_PROPOSALS, tb.metropolis_hastings, tb.sample, tb.fit_vi, tb.fit_laplace)
# No one would use these in hundreds of dimensions, where they take minutes to fail.
LOW_DIMENSIONAL = (*TAKE_PROPOSALS, tb.metropolis_hastings)


def outcome(method, known, seed):
    """The index of the outcome, and a few words about it."""
    arguments = (known.proposal,) if method in TAKE_PROPOSALS else ()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = method(known.target, *arguments, seed=seed, progress=False)
    except (tb.InferenceError, tb.ModelError) as error:
        return 2, str(error)
    count = np.size(known.mean)
    mean, variance = (
        np.ravel(next(iter(each.values())) if isinstance(each, dict) else each)[:count]
        for each in (result.mean(), result.variance())
    )
    mean_error = np.max(np.abs(mean - np.asarray(known.mean)) / np.asarray(known.sd))
    sd_error = np.max(np.abs(np.sqrt(variance) / np.asarray(known.sd) - 1))
    right, ok = mean_error <= MAX_MEAN_ERROR and sd_error <= MAX_SD_ERROR, result.diagnostics.ok
    note = f"mean {mean_error:.2f}, sd {sd_error:.2f} {' '.join(result.diagnostics.problems)}"
    return (1 - ok if right else 2 + ok), note


def run(seeds, only=None, methods=None):
    """Counts of the outcomes by (target, whether it is easy, method)."""
    counts = collections.defaultdict(lambda: np.zeros(len(OUTCOMES), int))
    for build in TARGETS:
        if only and build.__name__ not in only:
            continue
        known = build()
        for method in METHODS:
            too_large = np.size(known.mean) > 100 and method in LOW_DIMENSIONAL
            if too_large or (methods and method.__name__ not in methods):
                continue
            began, key = time.perf_counter(), (build.__name__, known.easy, method.__name__)
            results = [outcome(method, known, seed) for seed in seeds]
            np.add.at(counts[key], [index for index, _ in results], 1)
            seconds = time.perf_counter() - began
            print(
                key[0], key[2], counts[key], f"{seconds:.0f} s", max(results)[1][:150], flush=True
            )
    return counts
