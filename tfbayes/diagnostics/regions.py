"""Where in the posterior the divergences gather."""

import numpy as np

from tfbayes.diagnostics.checks import Label

_MAX_NAMED = 3
_MAX_COMPARED = 2000
# Divergences cluster if their mean rank is this far from 0.5, and this many standard errors.
_MIN_SHIFT, _MIN_Z = 0.2, 3.5
# A reported region holds this share of the divergences.
_SHARE = 0.8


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
