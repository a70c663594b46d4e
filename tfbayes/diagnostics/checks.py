"""The checks behind a verdict. Each returns a `Doubt` for every failure, or an empty list."""

from collections.abc import Callable

import numpy as np

from tfbayes.diagnostics.convergence import Convergence
from tfbayes.diagnostics.remedies import Remedies, sentence
from tfbayes.diagnostics.verdict import Doubt

MAX_R_HAT = 1.01
_MAX_SPLIT_R_HAT_IF_NESTED = 1.2
MIN_ESS = 400
_MIN_E_BFMI = 0.2  # For each chain, as in Stan.
_MAX_DIVERGENCE_RATE = 5e-4
_MAX_NOISE = 0.25  # The sd of the log density's rounding error.
# Past this the weights have no variance, and so the standard errors mean nothing.
_MAX_PARETO_K = 0.5
# In locating divergences: the most parameters to name, and the most draws to compare.
_MAX_NAMED, _MAX_COMPARED = 3, 2000
# Divergences cluster if their mean rank is this far from 0.5, and this many standard errors.
_MIN_SHIFT, _MIN_Z = 0.2, 3.5
# A reported region holds this share of the divergences.
_SHARE = 0.8

Label = Callable[[int], str]

INTERRUPTED = Doubt(
    "interrupted", "The run was interrupted, so its draws are unchecked. Run it again to the end."
)


def _worst(values: np.ndarray, largest: bool) -> tuple[int, float]:
    index = int(np.argmax(values) if largest else np.argmin(values))  # NaN wins both.
    return index, float(values[index])


def chains(found: Convergence, label: Label, remedy: str) -> list[Doubt]:
    """Check that R-hat is low enough, and the bulk and tail ESS high enough."""
    # Split R-hat of short chains stays above 1.01 however many agree; nested R-hat does not.
    usual = round(1 + (MAX_R_HAT - 1) * found.leeway, 3)
    limit = usual if found.nested_r_hat is None else _MAX_SPLIT_R_HAT_IF_NESTED
    index, value = _worst(found.r_hat, largest=True)
    if not np.isfinite(value):
        message = (
            f"The chains are stuck: {label(index)} never moves within them, so R-hat is "
            "undefined. Raise num_warmup, and check that the density is smooth in it."
        )
        return [Doubt("stuck", message)]
    name = "R-hat"
    if value <= limit and found.nested_r_hat is not None:
        name, limit = "nested R-hat", usual
        index, value = _worst(found.nested_r_hat, largest=True)
    message = (
        f"The chains have not converged: {name} is {value:.3f} for {label(index)}, above "
        f"{limit}. {remedy} If it stays high, the posterior may have several modes (use "
        "smc_sample) or no finite mass (give every parameter a proper prior)."
    )
    problems = [Doubt("r_hat", message)] if value > limit else []
    for kind, ess in (("bulk", found.ess_bulk), ("tail", found.ess_tail)):
        index, value = _worst(ess, largest=False)
        if not value >= MIN_ESS:
            message = (
                f"The chains mix too slowly: the {kind} effective sample size (ESS) of "
                f"{label(index)} is {value:.0f}, below {MIN_ESS}. {remedy}"
            )
            return [*problems, Doubt("low_ess", message)]
    return problems


def invalid_density(count: float, remedies: Remedies) -> list[Doubt]:
    message = (
        f"The log density was NaN or +inf at {count:,.0f} points, which were left out, so the "
        f"result may be biased. {sentence(remedies.support)}."
    )
    return [Doubt("invalid_density", message)] if count else []


def finite(values: dict[str, np.ndarray]) -> list[Doubt]:
    """Check the numbers of a result. Each key says what they are, as the start of a sentence."""
    faults = [name for name, value in values.items() if not np.isfinite(value).all()]
    advice = (
        "is NaN or infinite, so its summaries mean nothing. Look for an overflow, a division by 0 "
        "or the log of a negative number, and for a prior that is too wide."
    )
    return [Doubt("invalid_values", f"{name} {advice}") for name in faults[:1]]


def diverges(count: float, total: int) -> bool:
    return count > _MAX_DIVERGENCE_RATE * total


def divergences(count: float, total: int, remedies: Remedies, where: str = "") -> list[Doubt]:
    message = (
        f"{count:,.0f} of {total:,} transitions diverged, so part of the posterior is out of "
        f"the sampler's reach.{where} Reparameterise it, tighten its prior there, or raise "
        f"target_accept. If the density ends at a hard bound, {remedies.support}, or use "
        "metropolis_hastings."
    )
    return [Doubt("divergences", message)] if diverges(count, total) else []


def longest_trajectories(share: float) -> list[Doubt]:
    message = (
        f"{share:.0%} of trajectories were cut off at the maximum tree depth or length, so the "
        "chains explore slowly. Reparameterise the model, or tighten very flat priors. If the "
        "density has jumps, use metropolis_hastings or smc_sample."
    )
    return [] if share <= 0.2 else [Doubt("max_trajectory", message)]


def e_bfmi(energies: np.ndarray) -> np.ndarray:
    """Each chain's estimated Bayesian fraction of missing information."""
    energies = energies.astype(np.float64)
    with np.errstate(all="ignore"):
        return np.mean(np.square(np.diff(energies)), axis=1) / energies.var(axis=1)


def energy(energies: np.ndarray) -> list[Doubt]:
    """Check each chain's E-BFMI, from energies of shape [chain, draw]."""
    if energies.shape[1] < 20:
        return []
    by_chain = e_bfmi(energies)
    slow = by_chain[by_chain < _MIN_E_BFMI]
    if not slow.size:
        return []
    message = (
        f"The energy mixes slowly in {len(slow)} of {len(energies)} chains (E-BFMI down to "
        f"{slow.min():.2f}, below {_MIN_E_BFMI}), as in a funnel or with heavy tails, so "
        "the tails may be missed. Reparameterise the model, or use lighter tails."
    )
    return [Doubt("energy", message)]


def precision(
    log_prob: np.ndarray,
    draws: np.ndarray,
    label: Label,
    remedies: Remedies,
    evaluate: Callable[[np.ndarray], np.ndarray],
    summed: bool = False,
) -> list[Doubt]:
    """Check that rounding is small beside the density's changes and the draws' spread.

    `evaluate` gives the density of flat points. `summed` says that it adds its terms in float64.
    """
    log_prob = _thinned(log_prob.ravel())
    columns = _thinned(draws.reshape(-1, draws.shape[-1]))
    dtype = columns.dtype
    remedy = sentence(remedies.float64) if dtype == np.float32 else "Centre and scale the problem"
    size = np.median(np.abs(log_prob[np.isfinite(log_prob)])) if np.isfinite(log_prob).any() else 0
    if size * np.finfo(np.float64 if summed else dtype).eps > 0.1:
        message = (
            f"{dtype} has run out of precision: the log density is about {size:.1e} in size, "
            f"so rounding hides its changes. {remedy}, or drop its constant terms."
        )
        return [Doubt("precision", message)]
    if dtype == np.float32 and not summed and (noise := _noise(columns, evaluate)) > _MAX_NOISE:
        message = (
            f"{dtype} has run out of precision: large terms of the log density cancel, and leave "
            f"a rounding error of about {noise:.1g} in it. {remedy}."
        )
        return [Doubt("precision", message)]
    with np.errstate(all="ignore"):
        rounding = np.abs(columns[0]) * np.finfo(dtype).eps
        spread = columns.std(0, np.float64)
    coarse = np.flatnonzero((rounding > 0.3 * spread) & (spread > 0))
    if not coarse.size:
        return []
    message = (
        f"{dtype} has run out of precision: {label(int(coarse[0]))} varies little more "
        f"than its rounding error. {remedy}."
    )
    return [Doubt("precision", message)]


def _noise(points: np.ndarray, evaluate: Callable[[np.ndarray], np.ndarray]) -> float:
    """The sd of the density's rounding error, from its third differences along a short line."""
    if not len(points):
        return 0.0
    centre = points[len(points) // 2]
    with np.errstate(all="ignore"):
        # Whole multiples of the floats' spacing, towards 0, keep the points exactly on the line.
        spacing, near = np.spacing(centre), np.quantile(np.abs(points - centre), 0.25, axis=0)
        step = spacing * np.maximum(np.round(0.02 * near / np.abs(spacing)), 3)
        line = centre - np.arange(16)[:, None] * np.where(centre == 0, 0, step)
        differences = np.diff(evaluate(line).astype(np.float64), 3)
    # The median passes over a true jump, and the edge of the support.
    return float(np.median(np.abs(np.where(np.isfinite(differences), differences, 0)))) / 3


def _thinned(rows: np.ndarray) -> np.ndarray:
    return rows[:: max(1, len(rows) // 255)]


def weights(ess: float, pareto_k: float, num_draws: int) -> list[Doubt]:
    problems = heavy_tail(pareto_k, ess / num_draws, "importance weights")
    message = (
        f"The weights leave an effective sample size (ESS) of {ess:.0f} from {num_draws:,} "
        f"draws, below {MIN_ESS}. Raise num_draws, use a proposal closer to the target, or "
        "use smc_sample."
    )
    return [*problems, Doubt("low_ess", message)] if ess < MIN_ESS else problems


def heavy_tail(pareto_k: float, efficiency: float, what: str) -> list[Doubt]:
    message = (
        f"Pareto k is {pareto_k:.2f}, above {_MAX_PARETO_K}: a few of the {what} dominate, so "
        "the estimate and its error cannot be trusted. Use a proposal with heavier tails, such "
        "as a StudentT, that covers all the mass."
    )
    # Values that are nearly all equal have a tail of no consequence, whatever its shape.
    return [] if pareto_k <= _MAX_PARETO_K or efficiency > 0.95 else [Doubt("pareto_k", message)]


def broadcast(size: int | None, name: str) -> list[Doubt]:
    message = (
        f"In {name}, the shapes ({size}, 1) and ({size},) broadcast to ({size}, {size}), which "
        "is then summed, so every row is paired with every other. Drop the column's last axis, "
        "as in y[:, 0]. If all pairs are meant, add the axis inside the function, "
        "with tf.expand_dims(y, 1)."
    )
    return [] if size is None else [Doubt("broadcast", message)]


def where_divergent(columns: np.ndarray, is_divergent: np.ndarray, label: Label) -> str:
    """Say where [chain, draw, column] draws diverged, in a sentence after a space, if any did."""
    # A chain that is stuck diverges again and again from one point, which counts once.
    bad = np.unique(columns[is_divergent][:_MAX_COMPARED], axis=0)
    if not len(bad):
        return ""
    rows = columns[:, :: max(1, columns[..., 0].size // _MAX_COMPARED)].reshape(-1, bad.shape[1])
    pairs = zip(np.sort(rows, axis=0).T, bad.T, strict=True)
    shift = np.array([np.searchsorted(everything, own).mean() for everything, own in pairs])
    shift = shift / len(rows) - 0.5
    least = max(_MIN_SHIFT, _MIN_Z / np.sqrt(12 * len(bad)))
    regions = []
    for index in np.argsort(-np.abs(shift))[:_MAX_NAMED]:
        if abs(shift[index]) > least:
            is_low = shift[index] < 0
            edge = np.quantile(bad[:, index], _SHARE if is_low else 1 - _SHARE)
            share = np.mean((rows[:, index] <= edge) == is_low)
            side = "below" if is_low else "above"
            regions.append(f"{label(int(index))} is {side} {edge:.3g} ({share:.0%} of the draws)")
    if not regions:
        return " They do not gather at either end of any one parameter."
    return f" Most began where {', and where '.join(regions)}."
