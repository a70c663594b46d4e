"""Finding a hierarchy's parents: the few coordinates that set the scales and locations of others.

Draws and gradients come as [draw, coordinate], in units of each coordinate's sd.
"""

import numpy as np

# Chance correlations stay under this many sds, among thousands of candidates.
_LEAST_Z = 6.0
# A scale parent must move others' log scales by variances that add up to this. One with a smaller
# effect is ignored, since a constant mass matrix handles it.
_LEAST_EFFECT = 0.25
# A location parent must cut some coordinates' residual variances by this many nats in all.
_LEAST_GAIN = 1.0
_MAX_CANDIDATES, _MAX_SEARCHED = 32, 64


def scale_parents(x: np.ndarray, g: np.ndarray, most: int) -> list[int]:
    """Greedily choose up to `most` coordinates that predict the log size of others' gradients."""
    count, dim = x.shape
    sizes = np.abs(g)
    sizes = np.log(sizes + 0.02 * np.median(sizes, 0) + 1e-300)
    sizes, x = (sizes - sizes.mean(0)).astype(np.float32), x.astype(np.float32)
    candidates = np.arange(dim)
    parents: list[int] = []
    for _ in range(min(most, dim - 1)):
        squares = np.square(x.T @ sizes) / (np.square(x).sum(0)[:, None] + 1e-3 * count)
        squares[np.arange(len(candidates)), candidates] = squares[:, parents] = 0
        # Each square is about `noise` by chance. Many may each be a little more, or one far more.
        noise = np.square(sizes).mean(0) + 1e-9
        excess = squares.sum(1) - noise.sum()
        is_clear = excess > _LEAST_Z * np.sqrt(2 * noise @ noise)
        is_clear |= (squares > _LEAST_Z**2 * noise).any(1)
        best = int(np.argmax(excess * is_clear))
        if not is_clear[best] or excess[best] < _LEAST_EFFECT * count:
            break
        parents.append(int(candidates[best]))
        # Regress out the chosen parent before looking for the next.
        unit = x[:, best] / np.linalg.norm(x[:, best])
        kept = np.argsort(-excess)[:_MAX_CANDIDATES]
        candidates, x = candidates[kept], x[:, kept]
        x, sizes = (each - np.outer(unit, unit @ each) for each in (x, sizes))
    return parents


def location_parents(
    x: np.ndarray, g: np.ndarray, log_scale: np.ndarray, given: list[int], most: int
) -> list[int]:
    """Choose up to `most` coordinates that those not `given` shrink towards at small scales."""
    children, varies = np.setdiff1d(range(x.shape[1]), given), log_scale.std(0)
    searched = np.argsort(-varies)[: min(_MAX_SEARCHED, np.sum(varies > 0.25))]
    children, scale = children[searched], np.exp(log_scale[:, searched])
    target, weights = x[:, children] / scale + scale * g[:, children], 1 / scale
    parents: list[int] = []
    for _ in range(most * (len(children) > 0)):
        known = np.concatenate([np.ones((len(x), 1)), x[:, parents]], 1)
        gains = np.zeros(x.shape[1])
        for own, values, weight in zip(children, target.T, weights.T, strict=True):
            if own in parents:
                continue
            design = np.concatenate([known * weight[:, None], known, x[:, given]], 1)
            basis = np.linalg.qr(design)[0]
            rest = values - basis @ (basis.T @ values)
            unseen = np.square(weight) @ np.square(x) - np.square((basis.T * weight) @ x).sum(0)
            norms = rest @ rest * np.maximum(unseen, 1e-9) + 1e-300
            share = np.square((rest * weight) @ x) / norms
            # Only a misfit beyond the noise of the first guess at the scale is worth a parent.
            before = rest @ rest / len(x)
            gain = np.log((before + 0.3) / (before * (1 - np.minimum(share, 1)) + 0.3))
            gains += np.where(np.arange(len(gain)) == own, 0, np.maximum(gain - 0.1, 0))
        gains[given + parents] = 0
        if gains.max() < _LEAST_GAIN:
            break
        parents.append(int(np.argmax(gains)))
    return parents
