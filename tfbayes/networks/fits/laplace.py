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
from tfbayes.networks.fits.training import Misfit, estimate_auxiliaries
from tfbayes.networks.fits.update import laplace_from_prior
from tfbayes.networks.heads import NOISE
from tfbayes.networks.laplace import forms
from tfbayes.networks.laplace.curvature import Curvature, accumulate
from tfbayes.networks.laplace.hyperparameters import (
    Balance,
    maximise_evidence,
    prior_factor,
    reference_scales,
)
from tfbayes.networks.laplace.low_rank import LowRank
from tfbayes.networks.laplace.sampling import usual_count, weighted_parts
from tfbayes.networks.linearised.jacobian import Chunk, Linearisation
from tfbayes.networks.linearised.shortcut import Shortcut
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.networks.network import BayesianNetwork
from tfbayes.networks.validation.calibrate import calibrated
from tfbayes.results.approximation import Approximation

_MOST_FITS = 8


def network_laplace(
    run: Run[BayesianNetwork], curvature: str, num_rows: int | None
) -> Approximation:
    network, loc = run.problem.structure, run.start.astype(np.float64)
    if network.prior is not None:
        return laplace_from_prior(run, curvature, num_rows)
    count = min(num_rows or usual_count(network), network.rows.count)
    kind = forms.choose(curvature, network, count)
    if network.is_linear:  # A linear model's one mode is exact, whether trained or not.
        run.has_gradient = True
        loc = find_mode(run, dense=run.dim <= 300).gaussian.loc
    linearisation = Linearisation(network, loc, joined=kind in ("full", "low rank"))
    forms.refuse_a_pass_for_each_pixel(network, linearisation.sites)
    summed, misfit = _curvature(run, linearisation, kind, count)
    solve, kind = summed.solve, "full" if linearisation.joined else kind
    squares = np.array([np.square(linearisation.values[k]).sum() for k in network.weights.shapes])

    def balance_at(scales: np.ndarray, factor: float) -> Balance:
        return Balance(solve(scales, factor**-2).determined, squares, misfit.squares, misfit.count)

    is_free = network.prior_scale is None
    scales, noise_factor = maximise_evidence(
        network, balance_at, reference_scales(network), is_free
    )
    noise, noise_sd = network.noise_scale, np.zeros(0)
    if network.learns_noise:
        noise = np.exp(linearisation.values[NOISE]) * noise_factor
        loc = run.layout.free.to_columns({**linearisation.values, NOISE: np.log(noise)})
        spare = balance_at(scales, noise_factor).spare / noise.size
        noise_sd = np.full(noise.size, (2 * spare) ** -0.5)
    elif network.learned_auxiliaries:
        sds = estimate_auxiliaries(network, linearisation.values)[1]
        noise_sd = np.concatenate([np.ravel(each) for each in sds.values()])
    shortcut = Shortcut(linearisation, run.readers)
    # The usual number of output draws would take a large classifier longer than its forward pass.
    is_large = network.weights.is_expensive and network.head.is_classifier
    few_draws = int(np.clip(3 * linearisation.channels, 32, 256)) if is_large else None

    @functools.lru_cache(maxsize=1 if kind == "full" else None)  # A full fit can take gigabytes.
    def fit_at(factor: float) -> Linearised:
        run.progress.advance(count // (_MOST_FITS + 1))
        blocks = solve(scales * factor, noise_factor**-2).blocks
        blocks = tf.nest.map_structure(lambda part: np.ascontiguousarray(run.cast(part)), blocks)
        fit = Linearised(loc, blocks, linearisation.joined, noise_sd, None, few_draws)
        return shortcut.added_to(fit) if curvature == "auto" else fit

    factor, spread = prior_factor(linearisation, fit_at, noise, run.readers, is_free)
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


def _curvature(run: Run, around: Linearisation, kind: str, count: int) -> tuple[Curvature, Misfit]:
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

    summed: Curvature
    if kind == "low rank":
        summed = LowRank.of(around, network.auxiliaries(around.values), one_pass, replicas)
    else:
        summed = accumulate(around, kind, one_pass, replicas)
    misfit.pool(replicas)
    return summed, misfit
