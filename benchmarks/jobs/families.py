"""First calls on the cases of `family_cases.py`."""

import numpy as np
import tensorflow_probability as tfp

import tfbayes as tb
from benchmarks.family_cases import SMALL, SPARSE
from benchmarks.harness import timed


def _fit(case, priors, **options):
    def call():
        model = tb.regression(case.formula, case.table, priors=priors, **case.options)
        return tb.sample(model, seed=0, progress=False, **options)

    seconds, fit = timed(call)
    return {"seconds": seconds, "ess": fit.info["ess"], "ok": fit.diagnostics.ok}, fit


def fit_small(case, **options):
    wide = tfp.distributions.Normal(0, 3)
    priors = {f"{k}_intercept": wide for k in "eac"} if "nonlinear" in case.options else None
    return _fit(case, priors, **options)


def first_call(name, target_ess):
    yield fit_small(SMALL[name](), target_ess=target_ess)[0]


def sparse(name):
    facts, fit = _fit(SPARSE[name](), {"coefficients": tb.horseshoe(5)})
    means, variances = fit.mean()["coefficients"], fit.variance()["coefficients"]
    yield facts | {"means": means.tolist(), "sds": np.sqrt(variances).tolist()}
