"""Finding a posterior's modes, and the share of its mass that each holds."""

from typing import NamedTuple

import numpy as np
import scipy.spatial
import scipy.special

from tfbayes.errors import InferenceError
from tfbayes.inference.core.evaluation import Evaluator
from tfbayes.inference.core.modes.climb import Summits, climb
from tfbayes.results.surrogates import Gaussian

# Without a prior, starts are scattered this far around the given one, in units of its size. A
# constrained coordinate is a log or a logit, for which the second is already far.
_RADII = (2.0, 5.0, 20.0, 100.0)
_CANDIDATES_A_CLIMBER = 16
_MAX_MODES, _MAX_DENSE, _DRAWS_A_MODE = 8, 200, 64
# A summit whose ELBO is lower than the best by this, and by a nat a dimension, holds no mass.
_HOPELESS_GAP = 200.0
# Two fits are of one mode if no coordinate differs by more sds than this.
_SAME_MODE = 3.0
# The fractions of the way between two summits at which a valley is looked for.
_WAYPOINTS = np.array([0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0])


class Mode(NamedTuple):
    """A region that holds mass: a Gaussian fit in flat coordinates, and the log of that mass."""

    gaussian: Gaussian
    log_mass: float


class _Terrain:
    """The log density at points that may be absurd, by the programs that the run has anyway."""

    def __init__(self, run: Evaluator) -> None:
        self.run = run

    def values(self, points: np.ndarray) -> np.ndarray:
        return self._evaluate(points)[0]

    def slopes(self, points: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.run.has_gradient:
            return self._evaluate(points)
        steps = 0.01 * scales
        moved = points[:, None] + steps[:, None] * np.eye(self.run.dim + 1)[:, 1:]
        values = self.values(moved.reshape(-1, self.run.dim)).reshape(len(points), -1)
        return values[:, 0], (values[:, 1:] - values[:, :1]) / steps

    def _evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        run, size = self.run, 256 if self.run.takes_batches else 1
        values, gradients = np.full(len(points), -np.inf), np.zeros(points.shape)
        for rows in (slice(at, at + size) for at in range(0, len(points), size)):
            try:
                if run.has_gradient:
                    values[rows], gradients[rows] = run.evaluate_with_gradients(points[rows])
                else:
                    values[rows] = run.evaluate(points[rows])
            except InferenceError:  # Outside XLA, the user's function may raise so far out.
                continue
        return np.where(values < np.inf, values, -np.inf), gradients


def find_modes(run: Evaluator, start: np.ndarray) -> list[Mode]:
    """The modes that valleys separate, from the heaviest down. Empty if only one is found."""
    terrain, rng = _Terrain(run), np.random.default_rng(0)
    count = 6 if run.is_expensive or run.density.in_python else 16
    # Differences cost an evaluation for each dimension, so their climb is cut short sooner.
    steps = 100 if run.has_gradient else min(1000 // run.dim, 60)
    with np.errstate(all="ignore"):
        starts = np.vstack([_starts(terrain, start, count, rng), *run.problem.parameters.guesses])
    centres, sds, _ = separate_summits(run, starts, steps)
    if len(centres) < 2:
        return []
    with np.errstate(all="ignore"):
        modes = [_weighed(terrain, *each, rng) for each in zip(centres, sds, strict=True)]
    modes = sorted((k for k in modes if np.isfinite(k.log_mass)), key=lambda k: -k.log_mass)
    return modes if len(modes) > 1 else []


@np.errstate(all="ignore")
def separate_summits(
    run: Evaluator, starts: np.ndarray, steps: int, first_log_sd: float = -3.0
) -> Summits:
    """Where climbers from these points end: the highest of each group that no valley divides."""
    terrain = _Terrain(run)
    summits = climb(terrain.slopes, starts, steps, first_log_sd)
    places = _separate(terrain, summits)
    return Summits(*(each[places] for each in summits))


def joined(known: list[Mode], found: list[Mode]) -> list[Mode]:
    """The modes of two searches, from the heaviest down. One that both have is taken as `known`."""

    def is_new(mode: Mode) -> bool:
        gaps = (np.abs(mode.gaussian.loc - k.gaussian.loc) / k.gaussian.sd for k in known)
        return all(each.max() > _SAME_MODE for each in gaps)

    return sorted([*known, *filter(is_new, found)], key=lambda each: -each.log_mass)


def _starts(
    terrain: _Terrain, start: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """The given start, and of many candidates those that best promise a mode and as many others."""
    problem, wanted = terrain.run.problem, _CANDIDATES_A_CLIMBER * count
    if problem.parameters.sample_prior:
        batches = problem.with_parameters(start=start, is_fixed=False).other_starts()
        points = next(batches)[:wanted]
        points[::4] = start + 0.1 * (points[::4] - start)  # A vague prior's own draws overflow.
    else:
        free, radii = problem.layout.free, np.resize(_RADII, wanted)[:, None]
        masks = {k: np.full(v, problem.layout.is_constrained(k)) for k, v in free.shapes.items()}
        reach = np.where(
            free.to_columns(masks), np.minimum(radii, _RADII[1]), radii * np.maximum(abs(start), 1)
        )
        points = start + reach * rng.uniform(-1, 1, reach.shape)
    values = terrain.values(points)
    points, values = points[np.isfinite(values)], values[np.isfinite(values)]
    chosen = dict.fromkeys([*local_peaks(points, values)[: count // 2], *range(len(points))])
    return np.concatenate([start[None], points[[*chosen][: count - 1]]]).astype(np.float64)


def local_peaks(points: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The points in order of how many neighbours lie nearer than any more probable point does."""
    ranks = points.argsort(0).argsort(0)
    by_distance = scipy.spatial.distance.cdist(ranks, ranks).argsort(1)
    return np.lexsort((-values, -np.cumprod(values[by_distance] <= values[:, None], 1).sum(1)))


def _separate(terrain: _Terrain, summits: Summits) -> list[int]:
    """The highest summit of each group that straight paths join without a valley."""
    centres, heights = summits.centres, summits.heights
    places: list[int] = []
    left = np.flatnonzero(heights > heights[:1].sum() - _HOPELESS_GAP - terrain.run.dim)
    while left.size and len(places) < _MAX_MODES:
        places.append(top := left[0])
        left = left[(np.abs(centres[left] - centres[top]) > summits.sds[top] / 2).any(1)]
        paths = centres[top] + _WAYPOINTS[:, None, None] * (centres[left] - centres[top])
        values = terrain.values(paths.reshape(-1, terrain.run.dim)).reshape(paths.shape[:2])
        left = left[values.min(0) < np.minimum(values[0], values[-1]) - 1]
    return places


def _weighed(
    terrain: _Terrain, centre: np.ndarray, sds: np.ndarray, rng: np.random.Generator
) -> Mode:
    """Estimate a mode's mass by importance sampling, from the better of two Gaussians."""
    dim, fits = len(centre), [Gaussian(centre, sds)]
    if dim <= _MAX_DENSE:
        points = centre + 0.3 * np.concatenate([np.diag(sds), -np.diag(sds)])
        ahead, behind = np.split(terrain.slopes(points, np.tile(sds, (2 * dim, 1)))[1], 2)
        if np.isfinite(hessian := (behind - ahead) * sds / 0.6).all():
            curvatures, axes = np.linalg.eigh(hessian + hessian.T)
            curvatures = np.maximum(np.abs(curvatures / 2), 1e-4)
            root = np.linalg.qr((axes / np.sqrt(curvatures)).T).R
            fits = [Gaussian(centre, sds[:, None] * root.T * np.sign(np.diag(root)))]
            fits.append(Gaussian(centre, sds / np.sqrt(np.abs(np.diag(hessian)).clip(1e-4))))

    def mode(fit: Gaussian) -> Mode:
        draws = fit.sample(_DRAWS_A_MODE, rng)
        log_weights = terrain.values(draws) - fit.log_prob(draws)
        return Mode(fit, float(scipy.special.logsumexp(log_weights, b=1 / len(draws))))

    return max(map(mode, fits), key=lambda each: each.log_mass)
