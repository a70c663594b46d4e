"""`Approximation`: a fitted distribution."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.special
import tensorflow as tf

from tfbayes import options
from tfbayes.annotations import Stored, Values
from tfbayes.diagnostics import checks, statistics
from tfbayes.errors import ModelError
from tfbayes.models.parameters.layout import Layout, constrain
from tfbayes.prediction.predictor import Fitted
from tfbayes.results.answers.members import Answering
from tfbayes.results.base import Result
from tfbayes.results.distribution import FlatFit
from tfbayes.results.draws import DrawSet
from tfbayes.results.posterior import Posterior
from tfbayes.results.report import Report
from tfbayes.results.surrogates import Gaussian, GaussianMixture, Surrogate
from tfbayes.runtime import seeds
from tfbayes.runtime.compiled.program import ProgramCache
from tfbayes.runtime.memory import require_memory

_PREDICTION_DRAWS, _LEAST_FOR_AN_ANSWER = 4000, 200
_STORED_QUANTILES = {"5%": 0.05, "50%": 0.5, "95%": 0.95}


@dataclass(frozen=True, repr=False, eq=False)
class Approximation(Result):
    """A distribution fitted to a posterior by `fit_laplace` or `fit_vi`. Do not construct one.

    Moments are exact where they have a closed form, and otherwise come from up to 20,000 draws.
    """

    _report: Report
    _surrogate: Surrogate
    # None if loaded without a model whose constraints are code. Stored draws then replace it.
    _known_layout: Layout | None
    _stored_draws: dict[str, np.ndarray] | None = None
    _stored_summary: dict[str, np.ndarray] | None = None

    def __post_init__(self) -> None:
        parts = tf.nest.flatten(self._surrogate.content())
        arrays = [k for k in parts if isinstance(k, np.ndarray) and k.dtype.kind == "f"]
        if type(self._surrogate) is Gaussian and self._normal_marginals:  # These take no draws.
            with np.errstate(all="ignore"):
                arrays += self._moments
        doubts = checks.finite({"The fit's mean or spread": np.array([k.sum() for k in arrays])})
        object.__setattr__(self, "_report", self._report.doubting(doubts))

    @property
    def history(self) -> pd.DataFrame:
        """The optimiser's steps: the `loss` and, for a Gaussian, each `loc` and `scale`."""
        return pd.DataFrame(self._report.history).rename_axis("step")

    def sample(self, num_draws: int = 4000, *, seed: Any = None) -> Posterior:
        """Draw independently from the fit, and return a `Posterior` that carries its verdict."""
        count = options.count("num_draws", num_draws)
        size = 24.0 * count * self._report.schema.size
        require_memory(size, f"{count:,} draws", "Lower num_draws.")
        draws = self._constrained(self._surrogate.sample(count, seeds.generator(seed)))
        linearised = self._surrogate if self._surrogate.is_linearised else None
        return Posterior(replace(self._report, history={}), draws.values, _linearised=linearised)

    def derive(self, fn: Callable[[Any], Any], *, seed: Any = None) -> Posterior:
        """A `Posterior` of `fn(params)` over fixed draws of the fit, as `Posterior.derive`."""
        return Posterior(self._report, self._draws.values).derive(fn, seed=seed)

    def to_arviz(self, *, by_row: bool = True) -> Any:
        """Export 4,000 fixed draws of the fit to ArviZ, as `Posterior.to_arviz`."""
        return self.sample(seed=0).to_arviz(by_row=by_row)

    @property
    def _flat_fit(self) -> FlatFit:
        return FlatFit(self._layout, self._surrogate, self.diagnostics)

    def _answering(self) -> Answering:
        sample = self._for_prediction if (few := self._affordable_draws) is None else None
        if sample is None:  # A large network predicts with too few draws for an interval.
            count = np.clip(2**25 // self._layout.size, 32, max(few or 0, _LEAST_FOR_AN_ANSWER))
            sample = self._balanced(int(count))
        return Posterior(self._report, sample.values)._answering()  # noqa: SLF001

    @property
    def _layout(self) -> Layout:
        if self._known_layout is None:
            raise ModelError(
                "This approximation's constraints are code, which a file does not hold. To draw "
                "from it, load it with its problem: load(path, model=...)."
            )
        return self._known_layout

    @cached_property
    def _cache(self) -> ProgramCache:
        problem = self._report.problem
        return problem.cache if problem and problem.layout is self._layout else ProgramCache()

    def _constrained(self, flat: np.ndarray) -> DrawSet:
        flat = flat[None].astype(self._layout.dtype.as_numpy_dtype)
        return DrawSet(self._report.schema, constrain(self._layout, self._cache, flat))

    @cached_property
    def _draws(self) -> DrawSet:
        """Fixed draws, for what has no closed form."""
        if self._stored_draws is not None:
            return DrawSet(self._report.schema, self._stored_draws)
        count = int(np.clip(2**23 // self._layout.size, 32, 20_000))
        flat = self._surrogate.sample(count, seeds.generator(0))
        if (moments := self._surrogate.moments()) is not None:
            flat = moments[0] + (flat - flat.mean(0)) * np.sqrt(moments[1] / flat.var(0))
        return self._constrained(flat)

    @cached_property
    def _normal_marginals(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The flat means and sds, if each value is a monotone function of one normal variable."""
        layout, moments = self._known_layout, self._surrogate.moments()
        if layout is None or moments is None or isinstance(self._surrogate, GaussianMixture):
            return None
        is_normal = layout.is_elementwise and not layout.schema.angles
        return (moments[0], np.sqrt(moments[1])) if is_normal else None

    def _at_scores(self, name: str, scores: np.ndarray) -> np.ndarray:
        """A parameter's constrained values at standard normal `scores` of its marginals."""
        layout = self._layout
        loc, sd = (layout.free.from_columns(each)[name] for each in self._normal_marginals or ())
        free = loc + np.multiply.outer(scores, sd)
        if not layout.is_constrained(name):
            return free
        return layout.bijectors[name].forward(tf.constant(free, layout.dtype)).numpy()

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        if self._stored_summary is not None:
            return self._stored_summary["mean"], self._stored_summary["variance"]
        layout, exact = self._known_layout, self._surrogate.moments()
        if (
            layout is None
            or exact is None
            or (layout.is_constrained() and not self._normal_marginals)
        ):
            return self._draws.moments
        means, variances = (layout.free.from_columns(each) for each in exact)
        nodes, weights = scipy.special.roots_hermitenorm(48)
        for name in layout.bijectors:
            values = self._at_scores(name, nodes)[None]
            means[name], variances[name] = statistics.moments(values, weights[None] / weights.sum())
        return layout.schema.to_columns(means), layout.schema.to_columns(variances)

    def _quantiles(self, levels: np.ndarray, chosen: slice | list[int]) -> np.ndarray:
        are_stored = levels.round(9).tolist() == [*_STORED_QUANTILES.values()]
        if self._stored_summary is not None and are_stored:
            return np.array([self._stored_summary[name][chosen] for name in _STORED_QUANTILES])
        if not self._normal_marginals:
            return self._draws.quantile(levels, chosen)
        scores, schema = scipy.special.ndtri(levels), self._report.schema
        values = schema.to_columns({k: self._at_scores(k, scores) for k in schema.shapes})
        return np.sort(values[:, chosen], axis=0)  # A constraint may reverse the order.

    @property
    def _affordable_draws(self) -> int | None:
        return self._model("predict")[1].affordable_draws

    @property
    def _fitted(self) -> Fitted:
        def draws(most: int | None) -> tuple[Values, np.ndarray | None]:
            count = most or self._affordable_draws
            return (self._balanced(count) if count else self._for_prediction).for_prediction()

        def equal_draws(most: int) -> Values:
            most = min(most, max(2**24 // self._layout.size, 32), self._affordable_draws or most)
            return self._balanced(most).flat()

        return Fitted(draws, equal_draws, self._surrogate, self._report.calibration)

    @cached_property
    def _for_prediction(self) -> DrawSet:
        return self._balanced(int(np.clip(2**24 // self._layout.size, 32, _PREDICTION_DRAWS)))

    def _balanced(self, count: int) -> DrawSet:
        require_memory(24.0 * count * self._layout.size, f"{count:,} draws", "Lower num_draws.")
        surrogate, rng = self._surrogate, seeds.generator(0)
        if not isinstance(surrogate, Gaussian):
            return self._constrained(surrogate.sample(count, rng))
        # Mirrored and whitened, the draws make a linear model's mean and variance exact.
        noise = rng.standard_normal((count // 2, self._layout.size))
        if noise.shape[1] <= len(noise) // 4:
            noise = np.linalg.solve(np.linalg.cholesky(noise.T @ noise / len(noise)), noise.T).T
        return self._constrained(surrogate.loc + surrogate.stretch(np.concatenate([noise, -noise])))

    def _content(self) -> Stored:
        layout = summary = None
        with suppress(LookupError):
            layout = self._known_layout and self._known_layout.stored()
        if not layout or type(self._known_layout) is not Layout:  # Its summary comes from draws.
            quantiles = self._quantiles(np.array([*_STORED_QUANTILES.values()]), slice(None))
            names = "mean", "variance", *_STORED_QUANTILES
            summary = dict(zip(names, (*self._moments, *quantiles), strict=True))
        return {
            "summary": summary,
            "family": self._surrogate.kind,
            "fit": self._surrogate.content(),
            "layout": layout,
            "draws": None if layout else self._draws.values,
        }

    def _describe(self) -> str:
        return str(self._report.info.get("family", self._surrogate.kind))
