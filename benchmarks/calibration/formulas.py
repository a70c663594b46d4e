"""Simulation-based calibration of regressions under `sample`: every process, and every family."""

import contextlib
import warnings
from functools import partial

import numpy as np
import pandas as pd
import scipy.special
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from benchmarks.calibration.ranks import NUM_RANKS, smallest_p_value
from tfbayes.formulas.kinds import formula_model
from tfbayes.formulas.regression import _problem
from tfbayes.likelihoods.families import FAMILIES
from tfbayes.models.target import problem_of

tfd = tfp.distributions

COUNT = 25
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.uniform(size=(COUNT, 3)), columns=["x", "z", "y"])
TABLE = TABLE.assign(t=range(COUNT), g=np.arange(COUNT) // 13)
_AREAS = np.arange(COUNT).reshape(5, 5)
graph = np.concatenate([np.c_[k[:-1].ravel(), k[1:].ravel()] for k in (_AREAS, _AREAS.T)])
KNOWN = pd.DataFrame(0.8 ** np.abs(np.subtract.outer(range(COUNT), range(COUNT))))
TERMS = ["trend(t, slope=True)", "season(t, period=4)", "ar(t, order=2, by=g)", "gp(x, z)"]
# Priors under which the rows stay in range.
OWN_PRIORS = {"shape": tfd.LogNormal(1.5, 0.4), "cutpoints": tfd.Normal(0, 1.5)}
OWN_PRIORS |= {"noise_scale": tfd.LogNormal(-0.5, 0.4), "df": tfd.LogNormal(2, 0.4)}


def _on(formula, y, table=TABLE, **options):
    return problem_of(tb.regression(formula, table.assign(y=y), **options))


def _terms():
    """Yields names, functions from `y` to a problem, and a first `y`."""
    for term in TERMS:
        yield term, partial(_on, f"y ~ {term}"), TABLE["y"]
    yield "covariances", partial(_on, "y ~ (1 | t)", covariances={"t": KNOWN}), TABLE["y"]
    term = "spatial(t, graph)"
    priors = {"intercept": tfd.Normal(2.5, 0.5), f"{term}_scale": tfd.HalfNormal(0.5)}
    yield term, partial(_on, f"y ~ {term}", family="poisson", priors=priors), np.arange(COUNT)


def _families():
    """The quantile's likelihood is not meant to have made the rows, so a test covers it."""
    table = pd.concat([TABLE] * 3, ignore_index=True)
    for name, family in FAMILIES.items():
        if not family.suits_formulas or name == "quantile":
            continue
        priors = {own: OWN_PRIORS.get(own, tfd.Beta(4, 8)) for own in family.parameters}
        first = "cutpoints" if family.needs == "cutpoints" else "intercept"
        priors |= {
            first: OWN_PRIORS.get(first, tfd.Normal(0.5, 0.5)),
            "coefficients": tfd.Normal(0, 1),
        }
        options = {"family": name, "priors": priors}
        options |= {"trials": 8} if family.needs == "trials" else {}
        counts = np.arange(len(table)) % (2 if family.classes == "two" else 3)
        is_whole = family.classes or not family.support.contains(np.array(0.5))
        yield (
            name,
            partial(_on, "y ~ x", table=table, **options),
            counts if is_whole else table["y"],
        )
    priors = {"top_intercept": tfd.Normal(3, 1), "rate_intercept": tfd.LogNormal(0.5, 0.4)}
    priors |= {"top_h_scale": tfd.HalfNormal(0.5), "noise_scale": tfd.LogNormal(-1.5, 0.3)}
    formulas = ["y ~ top * exp(-rate * x)", "top ~ 1 + (1 | h)", "rate ~ 1"]
    options = {"table": TABLE.assign(h=TABLE["t"] % 5), "nonlinear": True, "priors": priors}
    yield "nonlinear", partial(_on, formulas, **options), TABLE["y"]


def _simulated(on, first_y, count):
    """Yields truths from the prior, each with the problem of rows that it has made."""
    first = on(first_y)
    truths = first.sample_prior(count, tf.constant([0, 1]))
    for seed in range(count):
        truth = {name: each[seed] for name, each in truths.items()}
        rows = first.observed.likelihood.distribution(truth, first.data["x"], ())
        # To leave a table out for its rows alone, as for lacking a class, biases no rank.
        with contextlib.suppress(tb.ModelError):
            model = on(rows.sample(seed=tf.constant([1, seed])).numpy()).structure
            if model.encoder.classes == first.structure.encoder.classes:
                # The default priors must stay those that the truth was drawn from.
                same = formula_model(model.spec, model.given, {"priors": first.learned["priors"]})
                yield truth, _problem(same, False)


def _with_gaps(count):
    """Rows with a high `y` lack `a`. The priors are flat beside the rows, so one truth will do."""
    for seed in range(count):
        z, a, noise, chance = np.random.default_rng(seed).normal(size=(4, 150))
        y = 1 + 2 * (a := a + z / 2) - z + noise
        lacks = scipy.special.ndtr(chance) < scipy.special.expit(2 * (y - 2))
        table = pd.DataFrame({"z": z, "a": np.where(lacks, np.nan, a)})
        truth = {"intercept": 1.0, "coefficients": [-1.0, 2.0], "noise_scale": 1.0}
        yield truth, _on("y ~ z + a", y, table, missing="impute")


def _watched(values, leading):
    """Every scale, and three effects of each long array."""
    flat = (np.reshape(values[name], (*leading, -1)) for name in sorted(values))
    return np.concatenate([k[..., :: max(k.shape[-1] // 2, 1)] for k in flat], -1)


def _judged(name, problems):
    """The p-values of the truths' ranks among the draws, and among draws that are too narrow."""
    found, failures = [], 0
    for seed, (truth, problem) in enumerate(problems):
        with warnings.catch_warnings(action="ignore"):
            fit = tb.sample(problem, seed=seed, target_ess=400, progress=False)
        failures += bool(set(fit.diagnostics.codes) - {"prior_conflict"})
        draws = _watched({k: fit.draws[k] for k in truth}, (fit.sample_stats["lp"].size,))
        draws = draws[np.linspace(0, len(draws) - 1, NUM_RANKS - 1).astype(int)]
        both = np.array([draws, 0.4 * draws + 0.6 * draws.mean(0)])
        found.append(np.sum(both < _watched(truth, ()), 1))
    right, narrow = map(smallest_p_value, np.swapaxes(found, 0, 1))
    yield name, f"sample ({failures} of {len(found)} flagged)", right
    yield name, "broken (60% too narrow)", narrow


def terms(num_data_sets):
    """Yields (model, sampler, corrected p-value), as `families` does."""
    for name, on, y in _terms():
        yield from _judged(name, _simulated(on, y, num_data_sets))


def families(num_data_sets):
    yield from _judged("imputation", _with_gaps(num_data_sets))
    for name, on, y in [*_families()][::-1]:
        yield from _judged(name, _simulated(on, y, num_data_sets))
