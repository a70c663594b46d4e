"""Simulation-based calibration of the terms whose effects depend on one another, under `sample`."""

import warnings

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from benchmarks.calibration.ranks import NUM_RANKS, smallest_p_value
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.regression import _problem
from tfbayes.models.target import problem_of

tfd = tfp.distributions

COUNT = 25
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.uniform(size=(COUNT, 3)), columns=["x", "z", "y"])
TABLE = TABLE.assign(t=range(COUNT), g=np.arange(COUNT) // 13)
_AREAS = np.arange(COUNT).reshape(5, 5)
graph = np.concatenate([np.c_[k[:-1].ravel(), k[1:].ravel()] for k in (_AREAS, _AREAS.T)])
KNOWN = pd.DataFrame(0.8 ** np.abs(np.subtract.outer(range(COUNT), range(COUNT))))
MODELS = [
    ("trend(t, slope=True)", "gaussian"),
    ("season(t, period=4)", "gaussian"),
    ("ar(t, order=2, by=g)", "gaussian"),
    ("gp(x, z)", "gaussian"),
    ("(1 | t)", "gaussian"),
    ("spatial(t, graph)", "poisson"),
]


def _on(term, family, y):
    """Counts need priors under which they stay in range. The rest are the defaults."""
    priors = {"intercept": tfd.Normal(2.5, 0.5), f"{term}_scale": tfd.HalfNormal(0.5)}
    options = {"priors": priors if family == "poisson" else None, "family": family}
    options["covariances"] = {"t": KNOWN} if "|" in term else None
    return problem_of(tb.regression(f"y ~ {term}", TABLE.assign(y=y), **options))


def _watched(values, leading):
    """Every scale, and three effects of each long array."""
    flat = (np.reshape(values[name], (*leading, -1)) for name in sorted(values))
    return np.concatenate([k[..., :: max(k.shape[-1] // 2, 1)] for k in flat], -1)


def ranks(term, family, num_data_sets):
    """The truths' ranks among the draws and among too narrow ones, and the verdicts that failed."""
    first = _on(term, family, TABLE["y"] if family == "gaussian" else np.arange(COUNT))
    truths, found, failures = first.sample_prior(num_data_sets, tf.constant([0, 1])), [], 0
    for seed in range(num_data_sets):
        truth = {name: each[seed] for name, each in truths.items()}
        rows = first.observed.likelihood.distribution(truth, first.data["x"], ())
        model = _on(term, family, rows.sample(seed=tf.constant([1, seed])).numpy()).structure
        # The default priors must stay those that the truth was drawn from.
        same = FormulaModel(model.spec, model.given, {"priors": first.learned["priors"]})
        with warnings.catch_warnings(action="ignore"):
            fit = tb.sample(_problem(same, False), seed=seed, target_ess=400, progress=False)
        failures += bool(set(fit.diagnostics.codes) - {"prior_conflict"})
        draws = _watched(fit.draws, (fit.sample_stats["lp"].size,))
        draws = draws[np.linspace(0, len(draws) - 1, NUM_RANKS - 1).astype(int)]
        both = np.array([draws, 0.5 * (draws + draws.mean(0))])
        found.append(np.sum(both < _watched(truth, ()), 1))
    return *np.swapaxes(found, 0, 1), failures


def run(num_data_sets):
    """Yields (model, sampler, corrected p-value)."""
    for term, family in MODELS:
        right, narrow, failures = ranks(term, family, num_data_sets)
        yield f"{term}, {family}", f"sample ({failures} flagged)", smallest_p_value(right)
        yield f"{term}, {family}", "broken (half as wide)", smallest_p_value(narrow)
