"""`Mixture`: multivariate Students on a squashed space, and their fit to weighted points by EM.

A log scale's posterior often has a long tail towards 0, where the other scales take new values. A
sigmoid of each coordinate squashes such a tail into a short stretch, which a few components cover.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.special
import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.ops import random

_DF, _ITERATIONS = 10, 12
# A density that falls at least this fast in a coordinate's tails is bounded once squashed.
_RATE = 0.5
# A coordinate with a larger sd is no log, and is squashed more gently.
_WIDEST_LOG = 2.5
# A point gets a patch if it is this many times too rare.
_STICKY, _MOST_PATCHES, _PATCH_SHARES = 4.0, 4, (0.005, 0.1)


class Squash(NamedTuple):
    """The map `sigmoid(rates * (x - middles))`."""

    middles: Nest
    rates: Nest

    @classmethod
    def around(cls, means: np.ndarray, sds: np.ndarray, skews: Nest = 0.0) -> "Squash":
        """It is steepest on the side of the shorter tail, which makes the result less skewed."""
        rates = _RATE / np.maximum(sds / _WIDEST_LOG, 1)
        return cls(means - 1.5 * np.clip(skews, -1, 1) / rates, rates)

    def forward(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The squashed points, and the slopes there."""
        scores = self.rates * (points - self.middles)
        found = scipy.special.expit(scores)
        return found, np.maximum(self.rates * found * scipy.special.expit(-scores), 1e-300)

    def inverse(self, squashed: np.ndarray) -> np.ndarray:
        return self.middles + scipy.special.logit(squashed) / self.rates


class Mixture(NamedTuple):
    """`roots` are the scale matrices' Cholesky factors, and `inverses` their inverses."""

    shares: Nest
    centres: Nest
    roots: Nest
    inverses: Nest
    squash: Squash

    @classmethod
    def of(cls, shares: Nest, centres: Nest, matrices: Nest, squash: Squash) -> "Mixture":
        roots = np.linalg.cholesky(matrices)
        return cls(shares / shares.sum(), centres, roots, np.linalg.inv(roots), squash)

    @classmethod
    def near(cls, shares: Nest, centres: Nest, matrices: Nest, squash: Squash) -> "Mixture":
        """From components in the plain coordinates."""
        squashed, slopes = squash.forward(centres)
        return cls.of(shares, squashed, slopes[:, None] * matrices * slopes[..., None], squash)

    @property
    def matrices(self) -> np.ndarray:
        return self.roots @ self.roots.mT

    def under(self, squash: Squash) -> "Mixture":
        centres = self.squash.inverse(self.centres.clip(1e-3, 1 - 1e-3))
        slopes = self.squash.forward(centres)[1]
        matrices = self.matrices / (slopes[:, None] * slopes[..., None])
        return self.near(self.shares, centres, matrices, squash)

    def guarded(self, share: float, factor: float) -> "Mixture":
        """With a wider copy of each component, and a wide one over them all."""
        gaps = self.centres - (centre := self.shares @ self.centres)
        whole = np.tensordot(self.shares, self.matrices + gaps[:, None] * gaps[..., None], 1)
        shares = np.r_[(1 - share) * self.shares, share / 2 * np.r_[self.shares, 1]]
        matrices = np.r_[self.matrices, factor**2 * np.r_[self.matrices, [whole]]]
        return self.of(shares, np.r_[self.centres, self.centres, [centre]], matrices, self.squash)

    def unguarded(self) -> "Mixture":
        own = slice(len(self.shares) // 2)
        return self.of(self.shares[own], self.centres[own], self.matrices[own], self.squash)

    def with_component(self, point: np.ndarray, share: float = 0, ratio: float = 0) -> "Mixture":
        """One more, shaped as its nearest neighbour, that raises the density there by `ratio`."""
        centre = self.squash.forward(point[None])[0]
        nearest = np.argmax(terms := self.terms(centre)[0][:, 0])
        wanted = ratio * np.exp(terms).sum() / np.prod(np.diag(self.inverses[nearest]))
        shares = np.r_[self.shares, share or np.clip(wanted, *_PATCH_SHARES)]
        matrices = np.r_[self.matrices, self.matrices[[nearest]]]
        return self.of(shares, np.r_[self.centres, centre], matrices, self.squash)

    def terms(self, squashed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each weighted log density, and the squared distances, as [component, point]."""
        white = self.inverses @ (squashed.T - self.centres[..., None])
        squares = np.einsum("kdn,kdn->kn", white, white)
        heights = np.log(self.shares) + np.log(np.einsum("kdd->kd", self.inverses)).sum(1)
        return heights[:, None] - (_DF + len(white[0])) / 2 * np.log1p(squares / _DF), squares

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Up to a constant that all mixtures share."""
        squashed, slopes = self.squash.forward(points)
        return np.logaddexp.reduce(self.terms(squashed)[0]) + np.log(slopes).sum(1)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Of `count` draws, those that are the squash of any point."""
        chosen = rng.choice(len(self.shares), count, p=self.shares)
        noise = rng.standard_normal((count, self.centres.shape[1]))
        noise *= np.sqrt(_DF / rng.chisquare(_DF, (count, 1)))
        squashed = self.centres[chosen] + np.matvec(self.roots[chosen], noise)
        return self.squash.inverse(squashed[(np.abs(squashed - 0.5) < 0.5).all(1)])

    def draw(self, count: int, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Graph code for `sample` and `log_density`, which is +inf where there is no point."""
        (first, second), dim = random.split(seed), self.centres.shape[1]
        uniform = random.uniform([count, 1], first, tf.float64)
        chosen = tf.reduce_sum(tf.cast(uniform > tf.cumsum(self.shares)[:-1], tf.int32), 1)
        noise, rest = tf.split(random.normal([count, dim + _DF], second, tf.float64), [dim, _DF], 1)
        noise *= tf.math.rsqrt(tf.reduce_mean(tf.square(rest), 1, True))
        moves = tf.reduce_sum(tf.gather(self.roots, chosen) * noise[:, None], 2)
        squashed = tf.gather(self.centres, chosen) + moves
        white = tf.matmul(squashed - self.centres[:, None], self.inverses, transpose_b=True)
        heights = self.shares * tf.reduce_prod(tf.linalg.diag_part(self.inverses), 1)
        tails = (1 + tf.reduce_sum(tf.square(white), 2) / _DF) ** (-(_DF + dim) / 2)
        is_inside = tf.reduce_all(tf.abs(squashed - 0.5) < 0.5, 1)
        squashed = tf.where(is_inside[:, None], squashed, self.centres[0])
        slopes = tf.reduce_prod(self.squash.rates * squashed * (1 - squashed), 1)
        log_density = tf.math.log(tf.reduce_sum(heights[:, None] * tails, 0) * slopes)
        points = self.squash.middles + tf.math.log(squashed / (1 - squashed)) / self.squash.rates
        return points, tf.where(is_inside, log_density, np.float64(np.inf))


def fitted(
    points: np.ndarray, weights: np.ndarray, first: Mixture, size: int, rng: np.random.Generator
) -> Mixture:
    """Fit `size` components, from those of `first`, which are split until there are enough."""
    gaps = points - (means := np.average(points, 0, weights))
    sds = np.sqrt(np.average(gaps**2, 0, weights)) + 1e-12
    squash = Squash.around(means, sds, np.average((gaps / sds) ** 3, 0, weights))
    first, points = first.under(squash), squash.forward(points)[0]
    dim, counts = points.shape[1], weights * weights.sum() / (weights @ weights)
    shares, centres, matrices = [*first.shares], [*first.centres], [*first.matrices]
    while len(shares) < size:
        at = np.argmax(
            [share * np.trace(k) ** 0.5 for share, k in zip(shares, matrices, strict=True)]
        )
        move = 0.6 * np.linalg.cholesky(matrices[at]) @ rng.normal(size=dim) / math.sqrt(dim)
        shares[at], centres[at] = shares[at] / 2, centres[at] - move
        shares, centres = [*shares, shares[at]], [*centres, centres[at] + 2 * move]
        matrices.append(matrices[at])
    # A component with few points stays near where it began, so none can collapse.
    anchors, before, trust = np.clip(centres, 1e-3, 1 - 1e-3), np.array(matrices), dim + 2.0
    found = Mixture.of(np.array(shares), anchors, before, squash)
    for _ in range(_ITERATIONS):
        terms, squares = found.terms(points)
        owned = np.exp(terms - terms.max(0))
        owned *= counts / owned.sum(0)
        firm, totals = owned * (_DF + dim) / (_DF + squares), owned.sum(1)
        means = (firm @ points + anchors) / (firm.sum(1) + 1)[:, None]
        gaps = points - means[:, None]
        scatter = (firm[..., None] * gaps).mT @ gaps + trust * before
        found = Mixture.of(totals + 1, means, scatter / (totals + trust)[:, None, None], squash)
    return found


def patched(mixture: Mixture, points: np.ndarray, heights: Nest, weights: np.ndarray) -> Mixture:
    """Add components where the log densities `heights` are far above it (Raftery and Bao, 2010)."""
    for _ in range(_MOST_PATCHES):
        ratios = np.exp((gaps := heights - mixture.log_density(points)) - gaps.max())
        ratios /= np.exp(np.average(np.log(ratios + 1e-300), weights=weights))
        if ratios[worst := np.argmax(np.minimum(weights, weights.mean()) * ratios**2)] < _STICKY:
            break
        mixture = mixture.with_component(points[worst], ratio=ratios[worst])
    return mixture
