"""Laplace's approximation for a trained network, with its prior and noise chosen by the evidence.

MacKay (1992), "A practical Bayesian framework for backpropagation networks"; Immer, Korzepa and
Bauer (2021), "Improving predictions of Bayesian neural nets via local linearization".
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import scipy.optimize
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.data.rows.nests import some_rows
from tfbayes.inference.approximate.mode import find_mode
from tfbayes.inference.core.run import Run
from tfbayes.likelihoods.likelihood import row_log_prob
from tfbayes.networks import prior as network_prior
from tfbayes.networks.fits.training import Misfit, estimate_auxiliaries
from tfbayes.networks.heads import NOISE
from tfbayes.networks.linearised import curvature as network_curvature
from tfbayes.networks.linearised.curvature import Solver, usual_count, weighted_parts
from tfbayes.networks.linearised.forecast import Trials
from tfbayes.networks.linearised.jacobian import Chunk, Linearisation
from tfbayes.networks.linearised.shortcut import Shortcut
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.networks.network import BayesianNetwork
from tfbayes.networks.validation.calibrate import TUNING_DRAWS, TUNING_ROWS, best_spread, calibrated
from tfbayes.results.approximation import Approximation
from tfbayes.runtime.replicas import Replicas

_MAX_UPDATES = 100
_TOLERANCE = 2e-3
_MOST_FITS = 8
FitAt = Callable[[float], Linearised]

# What averaging over the weights may cost a classifier on its training rows, in nats a row.
_MAX_AVERAGING_COST = 0.01
_LEAST_LOG_FACTOR = -5.0
_FACTORS_FOR_CLASSES = (1.0, 0.5, 0.25, 0.125, 0.06, 0.015)
_FACTORS_FOR_NUMBERS: tuple[float, ...] = (1.0, 4.0, 0.25, 0.06)
# Validation rows lie near the training rows, so they say little of the variance far from them. A
# later factor is taken only if it gains this much on them, in nats.
_LEAST_GAIN_FOR_CLASSES, _LEAST_GAIN_FOR_NUMBERS = 2e-4, 0.01


def network_laplace(
    run: Run[BayesianNetwork], curvature: str, num_rows: int | None
) -> Approximation:
    network, loc = run.problem.structure, run.start.astype(np.float64)
    count = min(num_rows or usual_count(network), network.rows.count)
    kind = network_curvature.choose(curvature, network, count)
    if network.is_linear:  # A linear model's one mode is exact, whether trained or not.
        run.has_gradient = True
        loc = find_mode(run, dense=run.dim <= 300).gaussian.loc
    linearisation = Linearisation(network, loc, joined=kind == "full")
    solve, misfit = _curvature(run, linearisation, kind, count)
    squares = np.array([np.square(linearisation.values[k]).sum() for k in network.weights.shapes])
    scales, noise_factor = _maximise_evidence(network, squares, solve, misfit)
    noise, noise_sd = network.noise_scale, np.zeros(0)
    if network.learns_noise:
        noise = np.exp(linearisation.values[NOISE]) * noise_factor
        loc = run.layout.free.to_columns({**linearisation.values, NOISE: np.log(noise)})
        spare = max(misfit.count - solve(scales, noise_factor**-2).determined.sum(), 1) / noise.size
        noise_sd = np.full(noise.size, (2 * spare) ** -0.5)
    elif network.learned_auxiliaries:
        sds = estimate_auxiliaries(network, linearisation.values)[1]
        noise_sd = np.concatenate([np.ravel(each) for each in sds.values()])
    shortcut = Shortcut(linearisation, run.readers)
    # The usual number of output draws would take a large classifier longer than its forward pass.
    is_large = network.weights.is_expensive and network.head.is_classifier
    few_draws = int(np.clip(3 * network.head.width, 32, 256)) if is_large else None

    @functools.lru_cache(maxsize=1 if kind == "full" else None)  # A full fit can take gigabytes.
    def fit_at(factor: float) -> Linearised:
        run.progress.advance(count // (_MOST_FITS + 1))
        blocks = solve(scales * factor, noise_factor**-2).blocks
        blocks = tf.nest.map_structure(lambda part: np.ascontiguousarray(run.cast(part)), blocks)
        fit = Linearised(loc, blocks, linearisation.joined, noise_sd, None, few_draws)
        return shortcut.added_to(fit) if curvature == "auto" else fit

    factor, spread = _prior_factor(network, fit_at, noise, run.readers)
    fit, scales = fit_at(factor), scales * factor
    solution = solve(scales, noise_factor**-2)
    info = {
        **network.facts,
        "family": f"linearised, {kind} curvature",
        "curvature": kind,
        "curvature_rows": count,
        "prior_scale": dict(zip(network.weights.shapes, scales.tolist(), strict=True)),
        "prior_shrinkage": factor,
        "effective_parameters": solution.determined.sum(),
        **({} if noise is None else {NOISE: noise[()]}),
        **({"shortcut_error": fit.shortcut["error"]} if fit.shortcut else {}),
    }
    penalty = 0.5 * (np.sum(squares / scales**2) + solution.log_det)
    # The evidence is the linearised network's. Its distance from the true one is not known.
    evidence = misfit.log_likelihood(noise_factor) - penalty, math.nan
    report = run.report([] if network.is_linear else misfit.doubts(), info, evidence)
    return calibrated(Approximation(report, fit, run.layout), network, spread, run.readers)


def _curvature(run: Run, around: Linearisation, kind: str, count: int) -> tuple[Solver, Misfit]:
    network = around.network
    misfit = Misfit(network, around.values, count)
    replicas, passes = run.readers, itertools.count()
    chunks = around.chunks(lambda: weighted_parts(network, count, replicas), replicas)
    # Kronecker factors take two passes, and choosing the prior afterwards counts as one more.
    run.progress.begin("fitting", count * (3 if kind == "kronecker" else 2), "row")

    def one_pass() -> Iterator[Chunk]:
        is_first = not next(passes)
        for chunk in chunks:
            if is_first:
                misfit.add(chunk)
            yield chunk
            run.progress.advance(chunk.size * replicas.num_workers)

    solve = network_curvature.accumulate(around, kind, one_pass, replicas)
    misfit.pool(replicas)
    return solve, misfit


def _maximise_evidence(
    network: BayesianNetwork, squares: np.ndarray, solve: Solver, misfit: Misfit
) -> tuple[np.ndarray, float]:
    """MacKay's fixed point: each tensor's prior sd, and a factor on the noise's starting sds."""
    reference = np.array([float(network.constants["scales"][k]) for k in network.weights.shapes])
    scales, factor = reference, 1.0
    for _ in range(_MAX_UPDATES):
        determined, before = solve(scales, factor**-2).determined, np.append(scales, factor)
        if network.prior_scale is None:
            scales = network_prior.learned_scale(squares, determined, reference)
        if network.learns_noise:
            # Not below the start's floor, or a perfect fit would have no noise at all.
            variance = max(misfit.squares, 1.0) / max(misfit.count - determined.sum(), 1)
            # Halfway, since a network that nearly interpolates makes the full step swing.
            factor = math.sqrt(factor * math.sqrt(variance))
        if np.abs(np.log(np.append(scales, factor) / before)).max() < _TOLERANCE:
            break
    return scales, factor


def _prior_factor(
    network: BayesianNetwork, fit_at: FitAt, noise: Nest, replicas: Replicas
) -> tuple[float, float | None]:
    """Choose a factor on the evidence's prior sds and, with validation rows, the calibration.

    A saturated softmax has almost no curvature, so the Gaussian spreads to weights that the true
    posterior rules out. Left alone, it is far too unsure everywhere.
    """
    is_free = network.prior_scale is None
    if network.validation is None:
        is_tuned = is_free and network.head.is_classifier
        return _as_sure_as_before(network, fit_at, replicas) if is_tuned else 1.0, None
    factors, least_gain = _FACTORS_FOR_NUMBERS, _LEAST_GAIN_FOR_NUMBERS
    if network.head.is_classifier:
        factors, least_gain = _FACTORS_FOR_CLASSES, _LEAST_GAIN_FOR_CLASSES
    rows = some_rows(network.validation, TUNING_ROWS)
    trials, factors = Trials(network, rows["x"], replicas), factors if is_free else (1.0,)
    outputs = [trials.ask(fit_at(k), lambda at, _: at.outputs.draws(TUNING_DRAWS)) for k in factors]
    tune = functools.partial(best_spread, network.head, noise_scale=noise, y=rows["y"].numpy())
    spreads, losses = zip(*replicas.map_over_workers(tune, outputs), strict=True)
    first = next(at for at, loss in enumerate(losses) if not loss > min(losses) + least_gain)
    return factors[first], spreads[first]


def _as_sure_as_before(network: BayesianNetwork, fit_at: FitAt, replicas: Replicas) -> float:
    """Shrink the prior until averaging costs the training rows almost no log likelihood."""
    rows = network.unweighted_rows(512)
    trials, y, head = Trials(network, rows["x"], replicas), rows["y"], network.head
    outputs = trials.ask(fit_at(1.0), lambda each, _: each.outputs.draws(2)).mean(-1)  # Mirrored.
    plain = head.distribution(tf.constant(outputs), {}, network.row_shape)
    floor = np.mean(row_log_prob(plain, y, head.is_masked)) - _MAX_AVERAGING_COST

    @functools.cache
    def margin(log_factor: float) -> float:
        fit = fit_at(math.exp(log_factor))
        return trials.ask(fit, lambda each, at: each.log_prob_of(y.numpy()[at])).mean() - floor

    if margin(0.0) >= 0:
        return 1.0
    if margin(_LEAST_LOG_FACTOR) < 0:
        return math.exp(_LEAST_LOG_FACTOR)
    return math.exp(scipy.optimize.bisect(margin, _LEAST_LOG_FACTOR, 0.0, xtol=0.16))
