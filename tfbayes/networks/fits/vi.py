"""Variational inference over a network's weights, on mini-batches."""

from dataclasses import replace

import numpy as np

from tfbayes.diagnostics.verdict import Doubt
from tfbayes.inference.approximate.descent import VIOptions
from tfbayes.inference.approximate.vi_fit import SCHEDULE, optimise
from tfbayes.inference.core.run import Run
from tfbayes.networks.fits import start
from tfbayes.networks.fits.start import explained, notes_on, trained_start
from tfbayes.networks.network import BayesianNetwork
from tfbayes.networks.validation.calibrate import calibrated
from tfbayes.results.approximation import Approximation
from tfbayes.results.surrogates import Gaussian

_LEAST_STEPS, _USUAL_STEPS, _LEAST_EPOCHS, _MAX_NUMBERS = 2000, 20_000, 6, 1e11
_JUDGED_DRAWS = 16
_PLATEAU = 0.02  # Nats a row.


def network_vi(run: Run[BayesianNetwork], options: VIOptions) -> Approximation:
    network = run.problem.structure
    temperature = options.temperature or run.checkpoint.temperature
    num_draws = options.num_draws or (16 if run.dim <= 20 else 2 if run.dim < 10_000 else 1)
    options = replace(options, temperature=temperature, num_draws=num_draws)
    linear = network.is_linear
    if options.num_steps is None and not linear:
        options = replace(options, num_steps=_budget(run, options))
    fit = optimise(run, options, lambda: _start(run, options))
    before = explained(network, fit.start[None])
    after = explained(network, fit.surrogate.sample(_JUDGED_DRAWS, run.rng))
    problems = list(fit.problems)
    if not linear and _has_plateaued(fit.history["loss"] * temperature, network.rows.count):
        problems = [each for each in problems if each.code != "not_converged"]
    # Importance weights over many dimensions always degenerate, so they cannot judge this fit.
    if after < max(0.01, 0.5 * before) and not linear:
        sentence = (
            f"The fit has collapsed towards its prior: it explains {max(after, 0):.0%} of the "
            f"variance of y, where its start explained {max(before, 0):.0%}. Either x says "
            'little about y, or the rows are too few for VI: use sample, or weights="last_layer".'
        )
        problems.append(Doubt("collapsed", sentence))
    info = network.facts | fit.info | {"batch_size": options.batch_size or network.rows.count}
    if (moments := fit.surrogate.moments()) is not None:
        info["prior_scale"] = network.learned_scales(np.square(moments[0]) + moments[1])
    info["num_epochs"] = info["num_steps"] * info["batch_size"] / network.rows.count
    info["likelihood_temperature"] = temperature
    report = run.report(problems, info, None, fit.history, notes_on(temperature))
    return calibrated(Approximation(report, fit.surrogate, run.layout), network)


def usual_batch_size(network: BayesianNetwork) -> int | None:
    return (
        start.BATCH_SIZE if network.rows.count > start.BATCH_SIZE or network.rows.source else None
    )


def _start(run: Run[BayesianNetwork], options: VIOptions) -> Gaussian:
    network, loc = run.problem.structure, trained_start(run)
    # Steps are measured in these sds. Narrow ones keep what a trained network has learned.
    share = 0.01 if explained(network, loc[None]) > start.TRAINED else 0.1
    scale = options.init_scale or network.flat_scales() * share
    return Gaussian(loc.astype(np.float64), np.zeros(run.dim) + scale)


def _has_plateaued(losses: np.ndarray, num_rows: int) -> bool:
    """Whether the last eighth of a full run gained too little a row to matter for predictions."""
    if len(losses) < _LEAST_STEPS:
        return False
    before, after = np.array_split(losses.astype(np.float64), 8)[-2:]
    return bool(np.nanmean(before) - np.nanmean(after) < _PLATEAU * num_rows)


def _budget(run: Run[BayesianNetwork], options: VIOptions) -> int:
    """A fixed number of steps, since a network's loss keeps falling slowly as units are pruned."""
    network = run.problem.structure
    batch_size = options.batch_size or network.rows.count
    batches, share = network.rows.count / batch_size, batch_size / run.data["y"].shape[0]
    step_cost = (options.num_draws or 1) * run.density.cost * share + 20 * run.dim
    affordable = np.clip(_MAX_NUMBERS / step_cost, _LEAST_STEPS, _USUAL_STEPS)
    affordable = _LEAST_STEPS if network.weights.is_expensive else affordable
    return int(min(max(affordable, _LEAST_EPOCHS * batches), SCHEDULE.max_steps))
