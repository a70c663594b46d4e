"""The pilot fit: penalised likelihood by backfitting, which gives a regression its coordinates.

A rough fit will do, since the reparameterisation is exact whatever it finds. Files store the fit.
The scales of groups and smooths can have several modes, so they start both small and large.
"""

import contextlib
import copy
from collections.abc import Sequence

import numpy as np

from tfbayes.annotations import Stored, Values
from tfbayes.data.rows.nests import as_arrays, row_weights
from tfbayes.formulas.backfitting import Channel, Ridge
from tfbayes.formulas.linear_predictor import LinearPredictor
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.parameters.component import Estimates, Positive
from tfbayes.formulas.parameters.effects import BasisEffects, Effects
from tfbayes.formulas.slopes import curvature, slopes_at
from tfbayes.formulas.working_scale import KEY
from tfbayes.runtime.compiled.program import ProgramCache

_SWEEPS = 30
_NOISE = "noise_scale"
# In nats: the gain of a last sweep, and of the last before the scales are let go.
_NEGLIGIBLE_GAIN, _SMALL_GAIN = 0.01, 2.0
# Fits whose log scales all lie within so many sds have found one mode.
_SAME_END = 2.0
# In rough scales: a group's scale that hardly shrinks its effects, and one that removes them.
_LARGE, _SMALL = 5.0, 1e-6
# On its link's scale: an auxiliary parameter that varies more over the rows is not believed.
_WIDEST_RANGE = 20.0
# For a quantile's scale: the most fits, and a change in its log that calls for no other.
_ROUNDS, _SETTLED = 6, 0.2
# In nats: a curve's fit that is so much lighter than the best is no rival.
_HOPELESS_GAP = 40.0

Terms = list[Effects]


class _Fit:
    """The fit of all the channels, from one start."""

    last_gain = np.inf

    def __init__(self, model: FormulaModel, known: Values, start: Values | None = None) -> None:
        rows, self.model = model.rows.weighted_sample(), model
        self.x, self.shared = as_arrays(rows["x"]), model.shared(start or model.typical)
        self.slopes = slopes_at(model, rows, self.shared)
        self.row_weights = row_weights(rows)
        self.sources = model.sources
        self.channels = [Channel(source, self.x, model, start or known) for source in self.sources]
        for source, channel in zip(self.sources, self.channels, strict=True):
            if start and isinstance(source, LinearPredictor) and source.fixed:
                channel.move_to(source.fixed.centred(start))
        for effects, ridge in (pair for each in self.channels for pair in each.effects.items()):
            ridge.scale = (
                ridge.scale if effects.scale.fixed is None else np.ravel(effects.scale.fixed)
            )
        self.refresh()
        # Coefficients that can fit every row would drive the noise to 0, so it is held.
        self.is_saturated = self.channels[0].fixed.value.size >= len(self.row_weights)
        holds = self.is_saturated or bool(known)
        self.is_held = [
            isinstance(k, Positive) and (holds or k.fixed is not None) for k in self.sources
        ]

    @property
    def effects(self) -> dict[Effects, Ridge]:
        """Those whose scales are learned."""
        pairs = (pair for each in self.channels for pair in each.effects.items())
        return {effects: ridge for effects, ridge in pairs if effects.scale.fixed is None}

    @property
    def has_run_away(self) -> bool:
        """Free effects can fit a few rows exactly, with no noise there and any amount elsewhere."""
        auxiliary = self.values[len(self.model.main) :][: len(self.model.auxiliary)]
        is_finite = np.isfinite(self.log_likelihood + self.last_gain)
        return not (is_finite and (np.ptp(auxiliary, axis=1) < _WIDEST_RANGE).all())

    def refresh(self) -> None:
        self.values = np.array([each.at_rows() for each in self.channels])
        self.log_likelihood, self.gradient = self.slopes(self.values)

    def copy(self) -> "_Fit":
        twin = copy.copy(self)
        twin.channels = [copy.copy(each) for each in self.channels]
        return twin

    def _working(self, place: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The slopes and weights of reweighted least squares, and the weights across channels."""
        across = _finite(curvature(self.slopes, self.values, place, self.channels[place].unit))
        if self.model.family.needs == "scale":
            across = self._quantile_weights()[None]
        return _finite(self.gradient[place]), np.maximum(across[place], 0), across

    def _quantile_weights(self) -> np.ndarray:
        """The Fisher information near the fit. Far from it, that of a parabola over the loss."""
        model = self.model
        scale = model.working_scale.at(self.x["fixed"]).numpy()
        variance = model.spec.quantile * (1 - model.spec.quantile)
        distance = 2 * variance * np.abs(model.response.y - self.values[0]) / scale
        return self.row_weights * variance / scale**2 / np.maximum(distance, 1)

    def _tilt(self, place: int, across: np.ndarray) -> np.ndarray:
        """The slope in an auxiliary channel of the volume of the main one's effects, as in REML."""
        main, total = _finite(self.gradient[0]), self.row_weights.sum()
        if place < len(self.model.main) or not self.channels[0].effects or not main.any():
            return np.zeros(len(main))
        # The main channel's weights change at about the same rate as its slopes.
        rate = np.clip(main @ across[0] / (main @ main + 1e-300), -2, 2)
        return 0.5 * rate * min(self.channels[0].determined / total, 0.9) * self.row_weights

    def _improve(self, place: int) -> float:
        slopes, weights, across = self._working(place)
        tilt, values, before = self._tilt(place, across), self.values, self.log_likelihood

        def rise(move: np.ndarray) -> float:
            self.values = values.copy()
            self.values[place] += move
            self.log_likelihood, self.gradient = self.slopes(self.values)
            return self.log_likelihood - before + tilt @ move

        return self.channels[place].improve(slopes + tilt, weights, rise)

    def sweep(self, learns_scales: bool) -> float:
        gain = 0.0
        for place, channel in enumerate(self.channels):
            if not self.is_held[place]:
                gain += self._improve(place)
                for ridge, shares in channel.shares().items():
                    if learns_scales and ridge in self.effects.values():
                        gain += ridge.update_scale(shares)
        return gain

    def started(self, large: Terms, small: Terms) -> "_Fit":
        """A copy with these terms' scales large or small, in which all else has settled."""
        fit = self.copy()
        ridges = fit.effects
        for each in large:
            # A basis needs a far larger scale before its fastest waves are free.
            factor = len(each.penalty) ** 1.5 if isinstance(each, BasisEffects) else _LARGE
            ridges[each].scale = factor * each.rough_scale
        for each in small:
            ridges[each].scale, ridges[each].value = (
                _SMALL * each.rough_scale,
                0 * ridges[each].value,
            )
        fit.refresh()
        for _ in range(1 + _SWEEPS // 3):
            if fit.sweep(False) < _SMALL_GAIN:
                break
        for each in small:
            ridges[each].shrink()
        return fit

    def finished(self, known: Sequence["_Fit"] = ()) -> list["_Fit"]:
        """A converged copy, or nothing if it comes to a `known` end."""
        fit = self.copy()
        for _ in range(_SWEEPS):
            fit.last_gain = fit.sweep(True)
            if any(not fit.apart_from(each) for each in known):
                return []
            if fit.last_gain < _NEGLIGIBLE_GAIN:
                break
        return [fit]

    def apart_from(self, other: "_Fit") -> set[Effects]:
        """The terms whose scales are not those of another fit."""
        pairs = zip(self.effects.items(), other.effects.values(), strict=True)
        return {
            effects
            for (effects, own), its in pairs
            if (np.abs(np.log(own.scale / its.scale)) > _SAME_END * its.log_scale_sd).any()
        }

    def log_mass(self) -> float:
        """Roughly, the log of the posterior mass around the fit, up to a constant."""
        total = self.log_likelihood
        for place, channel in enumerate(self.channels):
            total += channel.log_volume(self._working(place)[1])
        for effects, ridge in self.effects.items():
            prior = float(effects.scale.log_prior({effects.scale.name: ridge.scale}))
            total += np.fmax(prior, -1e12) + np.log(ridge.scale * ridge.log_scale_sd).sum()
        return total

    def estimates(self) -> Estimates:
        model = self.model
        found = {each.name: each.guess for each in model.components if each.guess}
        for place, (source, channel) in enumerate(zip(self.sources, self.channels, strict=True)):
            if isinstance(source, LinearPredictor):
                name = source.fixed.name if source.fixed else ""
                found |= channel.estimates(name, *self._working(place)[:2])
            else:
                value = model.links[source.name].inverse(channel.fixed.value[0, 0]).numpy()
                sd = 1 if self.is_held[place] else channel.covariance.item() ** 0.5
                found[source.name] = {"value": value, "unit": min(sd, 1)}
        main = model.main[0]
        if (
            self.is_saturated
            and _NOISE in found
            and not model.feature
            and main.fixed
            and not main.effects
        ):
            own = found[main.fixed.name]
            noise = {"scale": _NOISE, "typical": found[_NOISE]["value"]}
            matrix = main.fixed_matrix(self.x) @ own["root"]
            own["saturated"] = noise | _saturation(matrix, *self._working(0)[:2])
        if len(self.shared):
            unit = min(2 / model.encoder.training.weights.sum() ** 0.5, 1.0)
            found[str(model.family.needs)] = {"value": self.shared, "unit": unit}
        return found


def _finite(values: np.ndarray) -> np.ndarray:
    return values if np.isfinite(values).all() else np.nan_to_num(values, posinf=0, neginf=0)


def _saturation(matrix: np.ndarray, slopes: np.ndarray, weights: np.ndarray) -> Stored:
    """What the rows say of coefficients with this design `matrix` and a unit covariance."""
    _, values, axes = np.linalg.svd(np.sqrt(weights)[:, None] * matrix, full_matrices=False)
    shares = np.minimum(values**2, 1)
    return {"directions": axes.T, "shares": shares, "pulls": axes @ (slopes @ matrix)}


def _other_end(start: _Fit, large: Terms, small: Terms, known: list[_Fit]) -> list[_Fit]:
    """A new end, if this start leads to one."""
    with contextlib.suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
        ends = start.started(large, small).finished(known)
        return [each for each in ends if not each.has_run_away]
    return []


def _ends(blank: _Fit) -> list[_Fit]:
    """The different fits that large and small scales lead to, from the heaviest down."""
    main = [k for each in blank.channels[: len(blank.model.main)] for k in each.effects]
    main = [each for each in main if each in blank.effects]
    auxiliary = [k for k in blank.effects if k not in main]
    ends = _other_end(blank, main, auxiliary, [])
    if main:
        ends += _other_end(blank, [], main + auxiliary, ends)
    ends = _by_mass(ends) or blank.finished()
    # One term at a time then leaves the best end for its other extreme.
    best, torn = ends[0], ends[0].apart_from(ends[-1])
    for each in main if len(main) > 1 and torn else ():
        ends += _other_end(best, [each], [], ends)
        ends += _other_end(best, [], [each], ends)
    for each in auxiliary:
        ends += _other_end(best, [each], [], ends)
    return _by_mass(ends)


def _by_mass(ends: list[_Fit]) -> list[_Fit]:
    return sorted(ends, key=lambda each: -each.log_mass()) if len(ends) > 1 else ends


def learn_working_scale(model: FormulaModel) -> None:
    """Fit a quantile and find its scale in turn, until that has settled."""
    for _ in range(_ROUNDS):
        (fit,), before = _Fit(model, {}).finished(), model.working_scale
        residuals = model.response._replace(y=model.response.y - fit.values[0])
        given = residuals, fit.x["fixed"], model.spec.quantile, fit.channels[0].determined
        model.working_scale, model.cache = before.of_residuals(*given), ProgramCache()
        changes = np.log(model.working_scale.at(given[1]) / before.at(given[1]))
        if np.abs(changes).max() < _SETTLED:
            break
    model.priors.defaults[KEY] = model.working_scale._asdict()


def fit(model: FormulaModel, known: Values | None = None) -> list[Estimates]:
    """The best fit, and then any others that may lie near another mode of the scales.

    Processes are left at 0 or at `known` values, and their parents at a guess.
    """
    blank = _Fit(model, known or {})
    if model.processes:
        guesses = (pair for each in model.processes for pair in each.guesses.items())
        return [
            blank.finished()[0].estimates() | {k: {"value": v, "unit": 1.0} for k, v in guesses}
        ]
    ends = _ends(blank) if blank.effects else blank.finished()
    # The sweeps do not know the user's priors, which may hold a scale where the data would not.
    if blank.effects and any(name.endswith("_scale") for name in model.spec.priors or ()):
        small = blank.started([], [*blank.effects])
        ends += [small] if all(map(small.apart_from, ends)) else []
    return [each.estimates() for each in ends]


def fit_from(model: FormulaModel, starts: list[Values]) -> list[Estimates]:
    """The best fit from each start, from the heaviest down, for a model with several optima."""
    fixed, found = [each.fixed for each in model.predictors if each.fixed], []
    for start in starts:
        blank = _Fit(model, {}, start)
        end = (_ends(blank) if blank.effects else blank.finished())[0]
        estimates, mass = end.estimates(), end.log_mass()
        for each in fixed:  # The sweeps know the user's priors only if they are normal.
            # A curve's optimum can be far narrower than the range that a prior allows.
            estimates[each.name]["is_narrow"] = True
            if not each.allows(estimates[each.name]["mean"]):
                estimates[each.name]["mean"] = each.centred(start)
            mass += 0 if each.is_normal else float(each.log_prior(start))
        found.append((np.nan_to_num(mass, nan=-np.inf), estimates))
    found.sort(key=lambda pair: -pair[0])
    return [estimates for mass, estimates in found if mass >= found[0][0] - _HOPELESS_GAP]
