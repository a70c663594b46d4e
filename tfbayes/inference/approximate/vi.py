"""Variational inference on a general problem: choosing a start, fitting, and checking."""

import numpy as np

from tfbayes.inference.approximate.descent import VIOptions
from tfbayes.inference.approximate.fit_check import check_fit
from tfbayes.inference.approximate.mode import find_mode
from tfbayes.inference.approximate.vi_fit import optimise
from tfbayes.inference.core.run import Run
from tfbayes.inference.core.start import axis_scales
from tfbayes.results.approximation import Approximation
from tfbayes.results.surrogates import Gaussian

_REMEDIES = {
    "mean_field": 'Mean field ignores correlations: use family="full_rank", or sample.',
    "full_rank": 'Use family="mixture" or "flow", or sample.',
}


def fit_and_check(run: Run, chosen: VIOptions) -> Approximation:
    if chosen.init_scale is None:
        fit = optimise(run, chosen, lambda: _best_start(run, chosen.family), path_only=True)
    else:
        start = Gaussian(run.start.astype(np.float64), np.full(run.dim, chosen.init_scale))
        fit = optimise(run, chosen, lambda: start)
    remedy = _REMEDIES.get(chosen.family, "Use sample or smc_sample.")
    check = check_fit(run, fit.surrogate, "Run it until it converges." if fit.problems else remedy)
    doubts = fit.problems + check.doubts
    report = run.report(doubts, fit.info | check.info, check.evidence, fit.history)
    return Approximation(report, fit.surrogate, run.layout)


def _best_start(run: Run, family: str) -> Gaussian:
    """Start at the mode or the initial point, by their ELBO. A hierarchy's mode can be a spike."""
    start = run.start.astype(np.float64)
    mode = find_mode(run, dense=family != "mean_field" or run.dim <= 300).gaussian
    with run.on_sample():
        scales = axis_scales(run, start)
    candidates = [
        Gaussian(each.loc, each.scale * factor)
        for each in (mode, Gaussian(start, scales))
        for factor in (1.0, 0.3, 0.03, 0.001)
    ]
    points = [each.sample(32, np.random.default_rng(0)) for each in candidates]
    log_fit = np.array([k.log_prob(at) for k, at in zip(candidates, points, strict=True)])
    with np.errstate(all="ignore"):
        losses = np.mean(log_fit - run.evaluate(np.concatenate(points)).reshape(log_fit.shape), 1)
    return candidates[np.argmin(np.where(np.isfinite(losses), losses, np.inf))]
