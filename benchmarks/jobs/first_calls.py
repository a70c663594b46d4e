"""What a user waits for: a first fit, a refit, a prediction, and the memory that is left behind."""

import gc
import statistics
import sys
from functools import partial

import numpy as np
import pandas as pd
import psutil

from benchmarks import posteriordb
from benchmarks.formula_cases import CASES
from benchmarks.harness import timed


def _fit(build, target_ess, seed=0):
    import tfbayes as tb

    seconds, result = timed(
        lambda: tb.sample(build(), target_ess=target_ess, seed=seed, progress=False)
    )
    return {"seconds": seconds, "ess": result.info["ess"], "ok": result.diagnostics.ok}


def posterior(folder, name, target_ess, source=None):
    """`source` is a checkout of another release."""
    sys.path[:0] = filter(None, [source])
    from benchmarks import posteriors

    data = posteriordb.load_data(folder, name)
    yield _fit(lambda: posteriors.build(name, data), target_ess)


def formula(name, target_ess):
    import tfbayes as tb

    case = CASES[name]
    table = case.data()
    yield _fit(lambda: tb.regression(case.formula, table, **case.options), target_ess)


def refits(target_ess):
    import tensorflow_probability as tfp

    import tfbayes as tb

    text, table = CASES["sleepstudy"].formula, CASES["sleepstudy"].data()
    priors = {"coefficients": tfp.distributions.Normal(10.0, 5.0)}
    builds = {
        "sleepstudy": lambda: tb.regression(text, table),
        "The same on other rows": lambda: tb.regression(text, table[table.index % 7 > 0]),
        "With another prior": lambda: tb.regression(text, table, priors=priors),
        "With one more term": lambda: tb.regression(f"{text} + I(Days^2)", table),
    }
    for job, build in builds.items():
        yield {"job": job, **_fit(build, target_ess)}
    result, row = tb.sample(builds["sleepstudy"](), seed=0, progress=False), table[:1]

    def answer():
        prediction = result.predict(row)
        return prediction.mean(), prediction.interval()

    seconds = statistics.median(timed(answer)[0] for _ in range(51))
    yield {"job": "One row's mean and interval, warm", "seconds": seconds}


def _line(count, seed):
    import tfbayes as tb

    rng = np.random.default_rng(seed)
    x = rng.normal(size=count)
    return tb.regression("y ~ x", pd.DataFrame({"x": x, "y": x + rng.normal(size=count)}))


def loo(num_rows):
    import tfbayes as tb

    seconds, found = timed(tb.sample(_line(num_rows, 0), seed=0, progress=False).loo)
    yield {"job": f"loo on {num_rows:,} rows", "seconds": seconds, "ok": found.diagnostics.ok}


def dropped_models(count):
    """Each has another number of rows, so that none could reuse a program of fixed shapes."""
    sizes = []
    for index in range(count):
        _fit(lambda index=index: _line(50 + index, index), 400)
        if index in (9, count - 1):
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss / 1e6)
    yield {"megabytes": sizes[-1] - sizes[0]}


def later_calls(folder, name, source=None, jit_compile=None):
    """The ESS a second of calls after the first, with the default `target_ess`."""
    sys.path[:0] = filter(None, [source])
    import tfbayes as tb
    from benchmarks import posteriors

    target = posteriors.build(name, posteriordb.load_data(folder, name))
    call = partial(tb.sample, target, progress=False, jit_compile=jit_compile)
    calls = [timed(partial(call, seed=seed)) for seed in range(4)]
    yield {"rate": statistics.median(result.info["ess"] / seconds for seconds, result in calls[1:])}
