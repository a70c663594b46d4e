"""Laplace's approximation for a trained network, with its prior and noise chosen by the evidence.

MacKay (1992), "A practical Bayesian framework for backpropagation networks"; Immer, Korzepa and
Bauer (2021), "Improving predictions of Bayesian neural nets via local linearization".
"""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tfbayes.inference.approximate.mode import find_mode
from tfbayes.inference.core.run import Run
from tfbayes.networks import prior as network_prior
from tfbayes.networks.fits import prior_factor
from tfbayes.networks.fits.training import Misfit, estimate_auxiliaries
from tfbayes.networks.heads import NOISE
from tfbayes.networks.linearised import curvature as network_curvature
from tfbayes.networks.linearised import curvature_rows
from tfbayes.networks.linearised.curvature import Solver
from tfbayes.networks.linearised.jacobian import Chunk, Linearisation
from tfbayes.networks.linearised.shortcut import Shortcut
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.networks.network import BayesianNetwork
from tfbayes.networks.validation.calibrate import calibrated
from tfbayes.results.approximation import Approximation

_MAX_UPDATES = 100
_TOLERANCE = 2e-3


def network_laplace(
    run: Run[BayesianNetwork], curvature: str, num_rows: int | None
) -> Approximation:
    network, loc = run.problem.structure, run.start.astype(np.float64)
    count = min(num_rows or curvature_rows.usual_count(network), network.rows.count)
    kind = network_curvature.choose(curvature, network, count)
    if network.is_linear:  # Its one mode is the exact answer, whether it was trained or not.
        run.has_gradient = True
        loc = find_mode(run, dense=run.dim <= 300).gaussian.loc
    linearisation = Linearisation(network, loc, joined=kind == "full")
    solve, misfit = _curvature(run, linearisation, kind, count)
    scales, noise_factor = _maximise_evidence(linearisation, solve, misfit)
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
    few_draws = _few_output_draws(network)

    @functools.lru_cache(maxsize=1 if kind == "full" else None)  # A full fit can take gigabytes.
    def fit_at(factor: float) -> Linearised:
        run.progress.advance(count // (prior_factor.MOST_FITS + 1))
        blocks = solve(scales * factor, noise_factor**-2).blocks
        blocks = tf.nest.map_structure(lambda part: np.ascontiguousarray(run.cast(part)), blocks)
        fit = Linearised(loc, blocks, linearisation.joined, noise_sd, None, few_draws)
        return shortcut.added_to(fit) if curvature == "auto" else fit

    factor, spread = prior_factor.choose(network, fit_at, noise, run.readers)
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
    penalty = 0.5 * (np.sum(_squares(linearisation) / scales**2) + solution.log_det)
    # The evidence is the linearised network's. Its distance from the true one is not known.
    evidence = misfit.log_likelihood(noise_factor) - penalty, math.nan
    report = run.report([] if network.is_linear else misfit.doubts(), info, evidence)
    return calibrated(Approximation(report, fit, run.layout), network, spread, run.readers)


def _few_output_draws(network: BayesianNetwork) -> int | None:
    """The usual number would take a large classifier longer than its forward pass does."""
    if network.weights.is_expensive and network.head.is_classifier:
        return int(np.clip(3 * network.head.width, 32, 256))
    return None


def _curvature(
    run: Run, linearisation: Linearisation, kind: str, count: int
) -> tuple[Solver, Misfit]:
    network, misfit = (
        linearisation.network,
        Misfit(linearisation.network, linearisation.values, count),
    )
    replicas, passes = run.readers, itertools.count()
    chunks = linearisation.chunks(
        lambda: curvature_rows.weighted_parts(network, count, replicas), replicas
    )
    # Choosing the prior afterwards counts as one more pass.
    run.progress.begin("fitting", count * (network_curvature.num_passes(kind) + 1), "row")

    def one_pass() -> Iterator[Chunk]:
        is_first = not next(passes)
        for chunk in chunks:
            if is_first:
                misfit.add(chunk)
            yield chunk
            run.progress.advance(chunk.size * replicas.num_workers)

    solve = network_curvature.accumulate(linearisation, kind, one_pass, replicas)
    misfit.pool(replicas)
    return solve, misfit


def _maximise_evidence(
    linearisation: Linearisation, solve: Solver, misfit: Misfit
) -> tuple[np.ndarray, float]:
    """MacKay's fixed point: each tensor's prior sd, and a factor on the noise's starting sds."""
    network = linearisation.network
    reference = np.array([float(network.constants["scales"][k]) for k in network.weights.shapes])
    scales, factor, squares = reference, 1.0, _squares(linearisation)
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


def _squares(linearisation: Linearisation) -> np.ndarray:
    return np.array(
        [np.square(linearisation.values[k]).sum() for k in linearisation.network.weights.shapes]
    )
