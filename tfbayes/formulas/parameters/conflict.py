"""Whether a default prior pulls a parameter against the data.

A pull is the slope of the posterior mean, in posterior sds, as the prior is raised to a power
(Kallioinen, Paananen, Buerkner and Vehtari, 2024). It needs only the posterior's draws.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tfbayes.annotations import Distribution
from tfbayes.diagnostics.verdict import Diagnostics, Doubt

# In posterior sds. Where the data bound a parameter on one side only, as under separation, the
# prior is there to hold it, and pulls by about 1.
_MOST_PULL, _MOST_PULL_IF_LOOSE = 0.5, 2.0
# A parameter is loose if it keeps this share of its prior's sd, or if its log has this sd.
_LOOSE_SHARE, _LOOSE_LOG_SD = 0.39, 0.3


class Pull(NamedTuple):
    """How far its default `prior` moves a parameter, in posterior sds."""

    label: str
    prior: str
    size: float
    is_loose: bool


def of_normal(scores: np.ndarray, priors: dict[str, str]) -> list[Pull]:
    """The pulls on draws [draw, entry] that are standard normal under `priors`, by label."""
    if not (scores.size and np.isfinite(scores).all()):
        return []
    mean, found = scores.mean(0), []
    _, sds, axes = np.linalg.svd((scores - mean) / np.sqrt(len(scores)), full_matrices=False)
    along, is_loose = sds * (axes @ mean), sds > _LOOSE_SHARE
    # Many loose directions are no worse than one, so only the strongest counts.
    strongest = is_loose & (np.abs(along) == np.abs(along * is_loose).max())
    for chosen, loose in ((~is_loose, False), (strongest, True)):
        label = [*priors][np.argmax(np.abs((chosen * along) @ axes))]
        found.append(Pull(label, priors[label], float(np.linalg.norm(chosen * along)), loose))
    return found


def of_positive(draws: np.ndarray, prior: Distribution, labels: list[str], text: str) -> list[Pull]:
    """The downward pulls on the logs of positive draws. These priors all allow small values."""
    logs = np.log(np.maximum(draws, 1e-300)).reshape(len(draws), -1)
    log_prior = prior.log_prob(draws).numpy().reshape(logs.shape) + logs
    sds = logs.std(0)
    with np.errstate(all="ignore"):
        sizes = np.mean((logs.mean(0) - logs) * (log_prior - log_prior.mean(0)), 0) / sds
    each = zip(labels, sizes, sds > _LOOSE_LOG_SD, strict=True)
    return [Pull(label, text, size, is_loose) for label, size, is_loose in each]


def verdict(pulls: Iterable[Pull], remedy: str) -> Diagnostics:
    """Fail for the strongest pull that is too strong, or else mention a loose parameter's."""
    strong = sorted((k for k in pulls if k.size > _MOST_PULL), key=lambda k: -k.size)
    for each in strong:
        if not each.is_loose or each.size > _MOST_PULL_IF_LOOSE:
            sentence = (
                f"The default prior of {each.label}, {each.prior}, pulls it against the data, by "
                f"{each.size:.1f} posterior sds or more. Look for extreme values in the data, and "
                f"for a predictor that separates the outcomes, or {remedy}."
            )
            return Diagnostics((Doubt("prior_conflict", sentence),))
    notes = (
        f"The data set no clear limit to the size of {each.label}, so its default prior does."
        for each in strong[:1]
    )
    return Diagnostics((), tuple(notes))
