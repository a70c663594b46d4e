"""`Predictive`: the distribution of new observations."""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.special

from tfbayes import options
from tfbayes.data import picking
from tfbayes.data.alignment import check_rows, is_unlabelled, pandas_parts, row_index
from tfbayes.data.encoder import censoring_masks
from tfbayes.data.frames import as_pandas, is_container
from tfbayes.data.reader import to_array
from tfbayes.data.rows.nests import censored_sides
from tfbayes.data.views import read_only, without_mathematics
from tfbayes.diagnostics.verdict import Diagnostics
from tfbayes.errors import ModelError, warn_at_caller
from tfbayes.likelihoods.observations import NamesOfY
from tfbayes.prediction import judging
from tfbayes.prediction.adjusted import Calibration
from tfbayes.prediction.forecast import Forecast, Moments
from tfbayes.prediction.plots import bands
from tfbayes.prediction.predictor import Predictor
from tfbayes.runtime import seeds
from tfbayes.runtime.memory import require_memory
from tfbayes.runtime.pickling import Picklable

# Results lie above predictions, so `results/` fills in the functions that make one.
RESULT_MAKERS: dict[str, Callable[..., Any]] = {}


class Predictive(Picklable):
    """The posterior predictive: the distribution of `y` at some rows, averaged over parameters.

    Every method returns a NumPy array with one entry a row, and computes it when first asked. For
    classes, the mean and variances are those of each class's indicator.
    """

    def __init__(
        self,
        forecast: Forecast,
        x: Any,
        diagnostics: Diagnostics | None = None,
        calibration: Calibration | None = None,
        predictor: Predictor | None = None,
    ) -> None:
        self._forecast, self._x, self._calibration = forecast, as_pandas(x), calibration
        self._diagnostics, self._predictor = diagnostics or Diagnostics(), predictor
        self._names = predictor.observations.names if predictor else NamesOfY()
        check_rows({"x": x}, forecast.num_rows)
        self._index = row_index(x, forecast.num_rows)

    @cached_property
    def _moments(self) -> Moments:
        with np.errstate(invalid="ignore", over="ignore"):
            moments = Moments(*map(read_only, self._forecast.moments()))
        if not all(np.isfinite(each).all() for each in moments[:3]):
            warnings.warn(
                "The predictive mean or variance is not finite: for some draws the likelihood has "
                "none, as with a StudentT of df <= 2, or it overflows. Use interval or sample.",
                RuntimeWarning,
                stacklevel=4,
            )
        return moments

    @property
    def diagnostics(self) -> Diagnostics:
        """The verdict of the result that made this prediction."""
        return self._diagnostics

    @property
    def classes(self) -> list[Any] | None:
        """The labels of the classes, in the order of `probabilities`, if `y` came with labels."""
        return self._names.classes

    def mean(self) -> np.ndarray:
        """The posterior predictive mean of `y` at each row."""
        return self._moments.mean

    def variance(self) -> np.ndarray:
        """The predictive variance: the sum of the epistemic and aleatoric parts."""
        return self._moments.epistemic + self._moments.aleatoric

    def epistemic_variance(self) -> np.ndarray:
        """The variance of the mean of `y` over the posterior, which more data would shrink."""
        return self._moments.epistemic

    def aleatoric_variance(self) -> np.ndarray:
        """The variance of the noise in `y`, averaged over the posterior."""
        return self._moments.aleatoric

    def probabilities(self) -> np.ndarray:
        """Class probabilities, of shape [row, class], or the probability of 1 for a Bernoulli."""
        if self._forecast.outcome == "numeric":
            raise ModelError(
                "Probabilities and entropy need a Bernoulli or categorical likelihood. Use mean, "
                "variance or interval."
            )
        return self._moments.mean

    def entropy(self) -> np.ndarray:
        """The entropy of the predicted class probabilities at each row, in nats."""
        p = np.clip(self.probabilities(), 0, 1)
        if self._forecast.outcome == "bernoulli":
            return scipy.special.entr(p) + scipy.special.entr(1 - p)
        return scipy.special.entr(p).sum(-1)

    def epistemic_entropy(self) -> np.ndarray:
        """The part of the class entropy that is due to uncertain parameters, in nats."""
        return self.entropy() - self.aleatoric_entropy()

    def aleatoric_entropy(self) -> np.ndarray:
        """The class entropy given the parameters, averaged over the posterior, in nats."""
        return np.minimum(self.entropy(), np.asarray(self._moments.noise_entropy))

    def interval(self, prob: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central interval `(low, high)` that holds a new `y` with probability `prob`.

        For a network with `validation` rows the interval is conformal. For ordered classes, its
        ends are their labels.
        """
        prob = options.probability("prob", prob)
        low, high = self._names.labelled(
            self._forecast.quantiles(np.array([1 - prob, 1 + prob]) / 2)
        )
        return low, high

    def quantile(self, prob: float = 0.5) -> np.ndarray:
        """The value that a new `y` stays under with probability `prob`, such as a median time."""
        levels = np.array([options.probability("prob", prob)])
        return self._names.labelled(self._forecast.quantiles(levels))[0]

    def mean_interval(self, prob: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central interval `(low, high)` for the mean of `y`, or for class probabilities."""
        prob = options.probability("prob", prob)
        low, high = self._forecast.mean_quantiles(np.array([1 - prob, 1 + prob]) / 2)
        return low, high

    def mean_draws(self, num_draws: int | None = None, *, seed: Any = None) -> np.ndarray:
        """Draws of the mean of `y`, or of class probabilities, as [draw, row, ...], without noise.

        All rows share a draw's parameters, and the draws count equally. By default there are as
        many as the prediction averages over.
        """
        count = options.optional_count("num_draws", num_draws)
        return self._forecast.mean_draws(count, seeds.generator(seed))

    def cdf(self, y: Any) -> np.ndarray:
        """The probability of a value up to `y`, which is one value or one a row.

        A survival curve is one less this. Classes are taken in the order of `classes`.
        """
        y, forecast = self._aligned(y), self._forecast
        if forecast.outcome != "numeric":
            shares = self.probabilities()
            if forecast.outcome == "bernoulli":
                shares = np.stack([1 - shares, shares], -1)
            if np.isscalar(y):
                y = np.full(shares.shape[:-1], y) if shares.ndim > 2 else pd.Series(y, self._index)
            places = np.nan_to_num(forecast.read_y(y)).astype(int)[..., None]
            return np.take_along_axis(shares.cumsum(-1), places, -1)[..., 0].clip(0, 1)
        is_named = isinstance(y, pd.DataFrame | dict) or is_container(y)
        values = (forecast.read_y(y) if is_named else to_array(y, "y")).astype(np.float64)
        return 0 - np.expm1(np.minimum(forecast.log_tail(values, "above"), 0))

    def class_set(self, prob: float = 0.9) -> np.ndarray:
        """For classes: a mask, [row, class], of a set that holds a new `y` with at least `prob`.

        The set is the smallest with that much probability or, for a network with `validation` rows,
        the conformal set. It always includes the likeliest class.
        """
        prob, shares = options.probability("prob", prob), self.probabilities()
        if self._forecast.outcome == "bernoulli":
            shares = np.stack([1 - shares, shares], -1)
        if self._calibration is not None:
            is_likeliest = shares == shares.max(-1, keepdims=True)
            return is_likeliest | (1 - shares <= self._calibration.threshold(prob))
        ordered = -np.sort(-shares, -1)
        needed = np.minimum((ordered.cumsum(-1) < prob).sum(-1), shares.shape[-1] - 1)
        return shares >= np.take_along_axis(ordered, needed[..., None], -1)

    def log_prob(self, y: Any) -> np.ndarray:
        """The log predictive density of each row of `y`."""
        return self._forecast.log_prob(self._aligned(y))

    def score(self, y: Any, *, censored: Any = None) -> pd.Series:
        """Score the prediction against the observed `y`, as means over the rows.

        `log_prob` is the log predictive density. For numbers there are also `rmse`, `crps` (from
        fixed draws) and the `coverage` of 90% intervals. For classes there are `accuracy`, `brier`
        and `ece`, the expected calibration error over 15 bins of confidence.

        `censored` is a column of `x` or an array, as for `Model`. By default it is the column that
        the model was given, or the training rows' own. Such a row has the probability beyond `y`,
        its chance of being covered, and only the error that is certain.
        """
        return pd.Series(judging.score(self._observed(y, censored)), dtype=float)

    def plot_calibration(
        self, y: Any, *, censored: Any = None, prob: float = 0.9, ax: Any = None
    ) -> Any:
        """Plot predicted probabilities against their frequencies in `y`, and return the axes.

        For numbers, this shows the coverage of intervals in all rows and in the tenths with the
        lowest and highest means. For classes, it shows the accuracy at each level of confidence.
        What chance allows is shown with probability `prob`. `censored` is as for `score`.
        """
        prob = options.probability("prob", prob)
        return judging.plot_calibration(self._observed(y, censored), prob, ax)

    def _observed(self, y: Any, censored: Any) -> judging.Observed:
        values = self._forecast.read_y(y := self._aligned(y))
        if censored is None and self._predictor:
            censored = self._predictor.censoring(self._x, values)
            if censored is None:
                warn_at_caller(
                    "The model has censored rows, but x does not say which of these are, so all "
                    "are taken as observed. Pass censored, or censored=False.",
                    UserWarning,
                )
        sides = np.zeros(len(values), int)
        if censored is not None and censored is not False:
            column = picking.one_a_row(self._x, censored, len(values), "censored")
            sides = censored_sides({"y": values} | censoring_masks(column, len(values)))
        if sides.any() and values.ndim > 1:
            raise ModelError("censored needs a y of one number a row. Leave it out.")
        return judging.Observed(self._forecast, self._moments.mean, y, values, sides)

    def _aligned(self, y: Any) -> Any:
        rows = pd.Series(0, self._index) if any(pandas_parts(self._x, "x")) else None
        check_rows({"x": rows, "y": y}, len(self._index))
        return as_pandas(y)

    def sample(self, n: int = 1, *, seed: Any = None) -> np.ndarray:
        """Draw `y` from the posterior predictive `n` times, as an array of shape [n, row, ...].

        Classes come as their labels, if `y` had some.
        """
        n, rows = options.count("n", n), self._forecast.num_rows
        require_memory(16.0 * n * rows, f"{n:,} draws at {rows:,} rows", "Ask for fewer of either.")
        return self._names.labelled(self._forecast.sample(n, seeds.generator(seed)))

    def impact(self, y: Any, *, num_draws: int = 4000, seed: Any = None) -> Any:
        """A `Posterior` of `y` less its prediction: the effect of what the model did not know.

        Fit to the rows before an intervention, and predict those after it. The result has the
        `average` and the `total` over the rows, the `relative` one, which is the total over the
        predicted total, and the `pointwise` one at each row. Its `plot()` shows them over time.

        Args:
            y: What was observed. A Series or a DataFrame is matched with the rows by its labels.
        """
        count, forecast = options.count("num_draws", num_draws, 2), self._forecast
        if forecast.outcome == "categorical":
            raise ModelError(
                "impact subtracts numbers, and y has classes. Compare its shares with "
                "probabilities(), or model one class as a Bernoulli."
            )
        y, index = as_pandas(y), self._index
        if isinstance(y, pd.Series | pd.DataFrame):
            has_labels = any(pandas_parts(self._x, "x"))
            may_match = has_labels and (len(y) == len(index) or not is_unlabelled(index))
            if may_match and y.index.is_unique and index.isin(y.index).all():
                y = y.reindex(index)
        observed = forecast.read_y(y := self._aligned(y)).astype(np.float64)
        index = row_index(y, len(index)) if is_unlabelled(index) else index
        what = f"{count:,} draws at {len(index):,} rows"
        require_memory(32.0 * count * observed.size, what, "Lower num_draws.")
        draws = forecast.sample(count, seeds.generator(seed)).reshape(count, *observed.shape)
        return RESULT_MAKERS["impact"](observed, draws, index, self._diagnostics)

    def to_dataframe(self) -> pd.DataFrame:
        """A table of means and variances, or of probabilities and entropies, indexed like `x`."""
        spread = "variance" if self._forecast.outcome == "numeric" else "entropy"
        first = {"mean" if spread == "variance" else "probability": self.mean()}
        names = (spread, f"epistemic_{spread}", f"aleatoric_{spread}")
        table, has_labels = {}, self.classes and self._forecast.outcome == "categorical"
        for name, values in {**first, **{name: getattr(self, name)() for name in names}}.items():
            is_class = has_labels and name == "probability"
            for place in np.ndindex(values.shape[1:]):
                shown = [*place[:-1], self._names.of_class(place[-1])] if is_class else place
                suffix = f"[{', '.join(map(str, shown))}]" if place else ""
                table[name + suffix] = values[:, *place]
        return pd.DataFrame(table, index=self._index)

    def plot(self, along: Any = None, *, by: Any = None, prob: float = 0.9, ax: Any = None) -> Any:
        """Plot the predictive mean with its intervals, and return the axes.

        Args:
            along: A column's name or one value a row. By default it is the only predictor that
                varies, else the rows in the order of their means. A series is one line. Other rows
                that differ in more than `along` get a line for each group, if a column has groups
                that explain it, and otherwise a point each.
            by: A column's name or one value a row. Up to six values get a line each and a legend.
                More get a panel each, as they do if `ax` is a list, and the axes come as an array.
        """
        prob, numeric = options.probability("prob", prob), self._forecast.outcome == "numeric"
        x = self._predictor.own_rows() if self._x is None and self._predictor else self._x
        shown = bands.Shown(x, self._moments, self.interval(prob) if numeric else None, prob)
        return bands.plot(shown, along, by, self._names, ax)

    def __repr__(self) -> str:
        rows = self._forecast.num_rows
        return f"Predictive({rows:,} row{'s' * (rows != 1)})"

    def _repr_html_(self) -> str:
        try:
            return without_mathematics(
                f"<b>{self!r}</b>" + self.to_dataframe().to_html(max_rows=10)
            )
        except ModelError:  # The likelihood has no moments.
            return f"<b>{self!r}</b>"
