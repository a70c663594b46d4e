"""Check tfbayes's methods against posteriordb's reference draws. Exits with 1 on any miss."""

import argparse
import sys
import time

import numpy as np
import pandas as pd

import tfbayes as tb
from benchmarks import harness, posteriordb, posteriors

LINEAR = ["kidiq", "sblrc"]

# Each method, the posteriors that it must match, and its options: only ever the run's length.
METHODS = {
    "sample": (tb.sample, list(posteriordb.POSTERIORS), {}),
    "metropolis": (tb.metropolis_hastings, [*LINEAR, "eight_schools"], {"num_draws": 50_000}),
    "vi": (tb.fit_vi, LINEAR, {"family": "full_rank"}),
    "importance": (tb.importance_sample, LINEAR, {"num_draws": 20_000}),
}


def check_method(method, name, data, reference, seed):
    """Return the worst mean error, the worst sd ratio and the run's diagnostics."""
    function, _, options = METHODS[method]
    result = function(posteriors.build(name, data), seed=seed, progress=False, **options)
    posterior = result.sample(20_000, seed=seed) if method == "vi" else result
    labelled = posteriordb.to_reference(name, posterior.draws, data)
    return *posteriordb.accuracy(labelled, reference, posterior.log_weights), result.diagnostics


def check_prediction(data, reference, seed):
    """The same for kidiq's scores, predicted from a DataFrame.

    The mean's error is in sds of the reference's regression line, which is far stricter than in
    sds of a score. The default prior is not the reference's, but both are weak.
    """
    frame = pd.DataFrame({"mom_iq": data["x"], "kid_score": data["y"]})
    model = tb.linear_regression(frame[["mom_iq"]], frame["kid_score"])
    posterior = tb.sample(model, seed=seed, progress=False)
    new = pd.DataFrame({"mom_iq": np.linspace(70, 140, 8)})
    prediction = posterior.predict(new)

    line = reference["beta[1]"].ravel() + new.to_numpy() * reference["beta[2]"].ravel()
    variance = line.var(axis=1) + np.mean(reference["sigma"] ** 2)
    errors = np.abs(np.asarray(prediction.mean()) - line.mean(axis=1)) / line.std(axis=1)
    ratios = np.sqrt(np.asarray(prediction.variance()) / variance)
    return *posteriordb.worst(errors, ratios), posterior.diagnostics


def judge(check, *arguments):
    """Run one check and return its cells. A run that fails must not hide the other checks."""
    start = time.perf_counter()
    try:
        mean_error, sd_ratio, diagnostics = check(*arguments)
    except (tb.ModelError, tb.InferenceError) as error:
        return [None, None, None, " ".join(str(error).split()), "MISS"]
    passed = diagnostics.ok and posteriordb.is_close(mean_error, sd_ratio)
    verdict = "ok" if diagnostics.ok else " ".join(diagnostics.problems)
    return [
        mean_error,
        sd_ratio,
        time.perf_counter() - start,
        verdict,
        "pass" if passed else "MISS",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    posteriordb.add_arguments(parser)
    methods = [*METHODS, "predict"]
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    rows = []
    for name in options.only:
        data = posteriordb.load_data(options.folder, name)
        inputs = data, posteriordb.load_reference(options.folder, name), options.seed
        for method in options.methods:
            if method == "predict" and name == "kidiq":
                rows.append([name, method, *judge(check_prediction, *inputs)])
            elif method in METHODS and name in METHODS[method][1]:
                rows.append([name, method, *judge(check_method, method, name, *inputs)])
        print(f"{name}: done", file=sys.stderr)

    print("A pass has a clean verdict, means within 0.1 reference sd and sds within 10%.")
    header = ["Posterior", "Method", "Worst mean error", "Worst sd ratio", "Seconds", "Verdict"]
    harness.print_table([*header, "Result"], rows)
    return int(any(row[-1] != "pass" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
