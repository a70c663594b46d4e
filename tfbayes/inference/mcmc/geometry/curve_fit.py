"""Learning a `Curve`, the partly non-centred form of a hierarchy, from draws and their gradients.

If a coordinate x is normal given its parents, with mean m and sd s, its gradient g satisfies
s g + (x - m) / s = 0 at every point, be it a draw or not. So a least-squares fit of that has no
sampling noise, and can use points far down a funnel's neck that no chain has reached yet.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfbayes.inference.mcmc.geometry.curve_regression import CurveLeastSquares, rough_log_scale
from tfbayes.inference.mcmc.geometry.points import Evaluate, bend, sheared, straighten, take_points
from tfbayes.inference.mcmc.geometry.scale_parents import location_parents, scale_parents
from tfbayes.inference.mcmc.geometry.shear_fit import fit_shear
from tfbayes.ops.mcmc.hamiltonian import Point
from tfbayes.ops.mcmc.reparameterisation import Curve, Reparameterisation


@dataclass(frozen=True)
class CurveFitter:
    # Arrays are padded to this many parents, so that one compiled program serves every fit.
    max_drivers: int = 8
    # The search for parents compares every pair of coordinates.
    max_dim: int = 6000
    # The search takes this range of draws. The fit is nearly exact, and needs fewer.
    least_draws: int = 48
    max_draws: int = 1024
    fitted_draws: tuple[int, int] = (192, 768)
    fitted_draws_per_dimension: int = 4
    # The quantiles of a parent at which a log scale may bend.
    knots: tuple[float, ...] = (0.3, 0.9)
    # A parent makes a funnel's neck if it moves some log scale by this sd. Only necks are probed:
    # elsewhere the far points would spoil the fit where the draws are.
    least_neck: float = 0.4
    # The curve is extrapolated and fitted again, out to each of these many sds in turn,
    reaches: tuple[float, ...] = (4.0, 8.0)
    # on this many points,
    probe_size: int = 64
    # less those where the reparameterised log density has fallen by more than this.
    max_fall: float = 40.0
    fall_per_coordinate: float = 0.5

    def fit(
        self, points: Point, evaluate: Evaluate, rng: np.random.Generator
    ) -> list[Reparameterisation]:
        """Candidate reparameterisations: none if no coordinate's scale depends on another."""
        dim = points.position.shape[1]
        # Drop the duplicates that rejected transitions leave.
        rows = np.unique(points.position @ np.cos(np.arange(dim)), return_index=True)[1]
        points = take_points(points, rng.permutation(rows)[: self.max_draws])
        varies = np.ptp(points.position, axis=0).all() and np.ptp(points.gradient, axis=0).all()
        if not (1 < dim <= self.max_dim and varies and len(rows) >= self.least_draws):
            return []
        with np.errstate(all="ignore"):
            if not (scaling := scale_parents(*_standardised(points, points), self.max_drivers - 1)):
                return []
            shear = fit_shear(points, scaling, evaluate, self.max_drivers)
            if shear.place.any():
                points, evaluate = straighten(shear, points), sheared(shear, evaluate)
            curve = self._fit_curve(points, scaling, evaluate, rng)
        # Non-centring can undo the intercept's shear, so also try the shear alone.
        plain = curve._replace(**{k: 0 * getattr(curve, k) for k in ("centre", "shift", "slopes")})
        curves = [curve] * bool(curve.slopes.any()) + [plain] * bool(shear.place.any())
        finite = [k for k in curves if all(np.isfinite(part).all() for part in (*k, *shear))]
        return [Reparameterisation(each, shear) for each in finite]

    def _fit_curve(
        self, points: Point, scaling: list[int], evaluate: Evaluate, rng: np.random.Generator
    ) -> Curve:
        x, g = _standardised(points, points)
        mean, sd = points.position.mean(0), points.position.std(0)
        children = np.setdiff1d(range(len(mean)), scaling)
        knots = np.quantile(x[:, scaling], self.knots, axis=0)
        form = _Form(mean, sd, scaling, children, knots, np.clip(2 * sd[scaling], 1.0, 3.0))
        log_scale = rough_log_scale(form.features(x), g[:, children])
        count = np.clip(self.fitted_draws_per_dimension * len(mean), *self.fitted_draws)
        x, g, log_scale = x[:count], g[:count], log_scale[:count]
        room = self.max_drivers - len(scaling)
        shifting = location_parents(x, g, log_scale, scaling, room)
        kept = ~np.isin(children, shifting)
        form = form._replace(parents=scaling + shifting, children=children[kept])
        fit = CurveLeastSquares(form.features(x), x[:, shifting], log_scale[:, kept], len(scaling))
        for reach in (*self.reaches, None):
            data = form.features(x), x[:, shifting], x[:, form.children], g[:, form.children]
            slopes, offsets = fit.solve(*data)
            curve = form.curve(slopes, offsets, self.max_drivers)
            effects = zip(scaling, form.effects(slopes, x[:count]), strict=True)
            necks = [parent for parent, effect in effects if effect > self.least_neck]
            if not (reach and necks):
                break
            far = _standardised(self._probe(curve, necks, points, reach, evaluate, rng), points)
            x, g = np.concatenate([x, far[0]]), np.concatenate([g, far[1]])
        return curve

    def _probe(
        self,
        curve: Curve,
        necks: list[int],
        points: Point,
        reach: float,
        evaluate: Evaluate,
        rng: np.random.Generator,
    ) -> Point:
        """Evaluate points far out along the parents in `necks`, where draws are rare."""
        count, dim = points.position.shape
        rows = np.arange(self.probe_size)
        sources = straighten(curve, take_points(points, rng.integers(count, size=len(rows))))
        sides, chosen = np.where(rows // len(necks) % 2, 1, -1), np.resize(necks, len(rows))
        distances = reach * sides * rng.uniform(0.4, 1, len(rows)) * points.position.std(0)[chosen]
        sources.position[rows, chosen] = points.position.mean(0)[chosen] + distances
        far = evaluate(bend(curve, sources.position))
        fall = sources.log_prob - straighten(curve, far).log_prob
        is_plausible = np.abs(fall) < self.max_fall + self.fall_per_coordinate * dim
        return take_points(far, is_plausible & np.isfinite(far.gradient).all(1))


def _standardised(points: Point, draws: Point) -> tuple[np.ndarray, np.ndarray]:
    mean, sd = draws.position.mean(0), draws.position.std(0)
    return (points.position - mean) / sd, points.gradient * sd


class _Form(NamedTuple):
    """A curve's parents, children and hinges. It is fitted to standardised coordinates."""

    mean: np.ndarray
    sd: np.ndarray
    parents: list[int]
    children: np.ndarray
    knots: np.ndarray
    sharpness: np.ndarray

    def features(self, x: np.ndarray) -> np.ndarray:
        """The scale parents and their soft hinges, in which each log scale is linear."""
        u, sharpness = x[:, self.parents[: len(self.sharpness)]], self.sharpness
        hinges = (np.logaddexp(0, (u - knot) * sharpness) / sharpness for knot in self.knots)
        return np.concatenate([u, *hinges], 1)

    def effects(self, slopes: np.ndarray, x: np.ndarray) -> list[float]:
        """For each scale parent, the largest sd that it gives to a log scale."""
        features, count = self.features(x), len(self.sharpness)
        return [(features[:, k::count] @ slopes.T[k::count]).std(0).max() for k in range(count)]

    def curve(self, slopes: np.ndarray, offsets: np.ndarray, size: int) -> Curve:
        """Undo the standardisation, and pad the arrays to `size` parents."""
        mean, sd, parents, children, knots, sharpness = self
        dim, kinds = len(mean), 1 + len(knots)
        places, first = np.arange(len(parents)), slice(len(sharpness))
        by_parent: tuple = (dim, size), size, (len(knots), size), size
        by_child = dim, (size, dim), (kinds * size, dim)
        curve = Curve(*map(np.zeros, by_parent + by_child))
        units = sd[parents[first]]
        curve.pick[parents, places], curve.origin[places], curve.sharpness[:] = 1, mean[parents], 1
        curve.knots[:, first], curve.sharpness[first] = knots * units, sharpness / units
        curve.centre[children] = mean[children] + sd[children] * offsets[:, 0]
        shifting = places[len(units) :]
        shifts = offsets[:, 1:].T * sd[children] / sd[parents, None][shifting]
        curve.shift[np.ix_(shifting, children)] = shifts
        by_kind = slopes.T.reshape(kinds, len(units), -1) / units[:, None]
        curve.slopes.reshape(kinds, size, dim)[:, first, children] = by_kind
        return curve
