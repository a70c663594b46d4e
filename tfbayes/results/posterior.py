"""`Posterior`: draws, perhaps weighted."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfbayes import options
from tfbayes.annotations import Stored, Values
from tfbayes.data.views import read_only, scalar_or_array
from tfbayes.diagnostics import checks, convergence, statistics
from tfbayes.diagnostics.verdict import Diagnostics, announce, extended
from tfbayes.errors import ModelError
from tfbayes.models.parameters.schema import LONE_NAME, Schema
from tfbayes.ops.mcmc.hmc_kernel import Tuning
from tfbayes.ops.mcmc.metric import metric_from
from tfbayes.ops.mcmc.reparameterisation import Curve, Reparameterisation, Shear
from tfbayes.prediction.predictor import Fitted
from tfbayes.results.answers import derived
from tfbayes.results.answers.members import Answering
from tfbayes.results.base import Result
from tfbayes.results.distribution import FlatFit, fit_density
from tfbayes.results.draws import DrawSet
from tfbayes.results.estimate import Estimate
from tfbayes.results.export import to_arviz
from tfbayes.results.report import POOL, Report
from tfbayes.results.surrogates import Surrogate
from tfbayes.runtime.compiled.batching import UserFunction
from tfbayes.runtime.compiled.program import ProgramCache, map_rows
from tfbayes.runtime.compiled.randomness import in_turn


@dataclass(frozen=True, repr=False, eq=False)
class Posterior(Result):
    """Draws from a posterior, as the sampling methods return them. Do not construct one."""

    _report: Report
    _values: dict[str, np.ndarray]
    _log_weights: np.ndarray | None = None
    _sample_stats: dict[str, np.ndarray] = field(default_factory=dict)
    _dependence: str = "independent"
    # The fit that the draws came from, if they are right only for its linearised network.
    _linearised: Surrogate | None = None

    def __post_init__(self) -> None:
        with np.errstate(invalid="ignore"):
            weights = self._draws.weights
        kept = ... if weights is None else weights > 0
        values = {f"A draw of {name!r}": value[kept] for name, value in self._values.items()}
        doubts = checks.finite(values | ({} if weights is None else {"A weight": weights}))
        object.__setattr__(self, "_report", self._report.doubting(doubts))

    @property
    def draws(self) -> Any:
        """The constrained draws, in the structure of the parameters, each [chain, draw, ...]."""
        return self._report.schema.pack(read_only(self._values))

    @property
    def log_weights(self) -> np.ndarray | None:
        """The log importance weights, [chain, draw], or None if the draws count equally."""
        return read_only(self._log_weights)

    @property
    def sample_stats(self) -> dict[str, np.ndarray]:
        """Statistics of each draw, [chain, draw], under ArviZ's names."""
        return read_only(self._sample_stats)

    @property
    def tuning(self) -> Any:
        """What the warm-up of `sample` learned, for `tfbayes.ops.HamiltonianMonteCarlo`."""
        stored, problem, stats = self._report.tuning, self._report.problem, self._sample_stats
        if not (stored and problem):
            raise ModelError(
                'Only gradient chains on all rows have a tuning, as from sample(method="chees"). '
                "If the result was saved, load it with its problem: load(path, model=...)."
            )
        parts = stored["bends"]
        change = parts and Reparameterisation(Curve(**parts[0]), Shear(**parts[1]))
        step_size, num_steps = (float(np.median(stats[k])) for k in ("step_size", "n_steps"))
        return Tuning(step_size, num_steps, metric_from(stored["metric"]), change, problem.layout)

    @in_turn
    def expectation(self, fn: Callable[[Any], Any], *, seed: Any = None) -> Estimate:
        """The posterior mean of `fn`, with its Monte Carlo error. The arguments are `derive`'s."""
        with self._evaluator(fn, seed) as evaluate:
            values = evaluate(self._draws.flat())
        with np.errstate(invalid="ignore"):
            parts = [self._estimate(part) for part in tf.nest.flatten(values)]
        value, error = (tf.nest.pack_sequence_as(values, each) for each in zip(*parts, strict=True))
        doubts = checks.finite({"The mean of fn": np.hstack([np.ravel(k) for k in parts])})
        announce(extended(Diagnostics(), doubts))
        return Estimate(value, error, extended(self.diagnostics, doubts))

    @in_turn
    def derive(self, fn: Callable[[Any], Any], *, seed: Any = None) -> "Posterior":
        """A `Posterior` of `fn(params)`, with the same chains, weights and verdict.

        Args:
            fn: Takes one point, and returns an array or a dict of them, by TensorFlow or NumPy.
                `params["coefficients[x]"]` finds an entry, and labels follow elementwise work.
                If it draws random numbers, each draw gets new ones.
            seed: Seeds the generators that `fn` draws from, which are then put back as they were.
        """
        with self._evaluator(fn, seed) as evaluate:
            found = evaluate(draws := self._draws.flat())
            named = _by_name(found)
            shapes = {name: value.shape[1:] for name, value in named.items()}
            own = self._report.schema
            labels = derived.followed_labels(lambda k: _by_name(evaluate(k)), own, draws, shapes)
        floats = {k: v.astype(np.result_type(v, np.float32)) for k, v in named.items()}
        values = {k: v.reshape(*self._draws.shape, *v.shape[1:]) for k, v in floats.items()}
        return self._derived(Schema(shapes, not isinstance(found, dict)).labelled(labels), values)

    def _derived(self, schema: Schema, values: dict[str, np.ndarray]) -> "Posterior":
        """Other values at the same draws, which have no model."""
        info = {name: value for name, value in self._report.info.items() if name != "mode"}
        report = replace(self._report, schema=schema, info=info, history={})
        report = replace(report, problem=None, signature=None, calibration=None, tuning=None)
        found = replace(self, _report=report, _values=values, _linearised=None)
        if found.diagnostics != self.diagnostics:
            announce(found.diagnostics)
        return found

    @cached_property
    def _flat_fit(self) -> FlatFit:
        if (problem := self._report.problem) is None:
            raise ModelError(
                "To fit a density to draws, load them with their problem: load(path, model=...). "
                "What derive returns has none."
            )
        if self._linearised:
            return FlatFit(problem.layout, self._linearised, self.diagnostics)
        density, doubts = fit_density(problem, self._draws, self._report.info.get("ess", np.inf))
        return FlatFit(problem.layout, density, extended(self.diagnostics, doubts))

    def _answering(self) -> Answering:
        if (sample := self._draws.thinned()) is self._draws:
            return Answering(sample, self._derived)
        fewer = replace(self, _values=sample.values, _sample_stats=sample.stats)
        return Answering(sample, fewer._derived)  # noqa: SLF001 (its own class)

    @contextlib.contextmanager
    def _evaluator(self, fn: Callable[[Any], Any], seed: Any) -> Iterator[Callable[[Values], Any]]:
        """Gives a function that evaluates `fn` at some draws. Both have one leading axis."""
        schema = self._report.schema
        first = schema.pack(
            {name: tf.constant(value[0, 0]) for name, value in self._values.items()}
        )
        function = UserFunction(derived.with_entries(fn, schema), first, name="fn")
        function.rehearse(first)
        program = ProgramCache().program("expectation", function.over_draws(seed), False)
        size = int(np.clip(2**22 // function.cost, 1, min(math.prod(self._draws.shape), 2**16)))
        with function.seeded(seed):
            yield lambda draws: map_rows(program, schema.pack(draws), size)

    def quantile(self, q: Any) -> Any:
        """Posterior quantiles, in the structure of the parameters. Several `q` add a first axis."""
        levels = np.asarray(q)
        is_numeric = levels.dtype.kind in "iuf" and levels.ndim <= 1
        if not (is_numeric and np.all(abs(levels - 0.5) <= 0.5)):
            raise ModelError(f"q must lie between 0 and 1, as in 0.95, not {q}.")
        return self._structured(self._draws.quantile(q))

    def to_dataframe(self) -> pd.DataFrame:
        """A table with a row for each draw, indexed by chain and draw, and any `weight` column."""
        index = pd.MultiIndex.from_product(map(range, self._draws.shape), names=["chain", "draw"])
        columns = self._draws.columns.reshape(len(index), -1)
        frame = pd.DataFrame(columns, index, self._report.schema.labels(), copy=True)
        if self._draws.weights is not None:
            frame[".weight" if "weight" in frame else "weight"] = self._draws.weights.ravel()
        return frame

    def to_arviz(self, *, by_row: bool = True) -> Any:
        """Export to ArviZ: draws (resampled if weighted) and, for a `Model`, their log prior.

        Args:
            by_row: Whether to add the groups that grow with the rows: the data, the log likelihoods
                and the replicates.
        """
        with_rows = options.flag("by_row", by_row) is not False
        problem = None if self._report.method == POOL else self._report.problem
        return to_arviz(self._draws, problem, self._fitted, with_rows)

    @cached_property
    def _draws(self) -> DrawSet:
        parts = self._values, self._log_weights, self._sample_stats, self._dependence
        return DrawSet(self._report.schema, *parts)

    def _errors(self, chosen: slice | list[int]) -> dict[str, np.ndarray]:
        columns = self._draws.unwrapped[..., chosen]
        if self._dependence == "markov" and self._draws.shape[1] >= 4:
            return convergence.summary_columns(columns, self._moments[1][chosen])
        return {"mcse_mean": self._estimate(columns.reshape(-1, columns.shape[-1]))[1]}

    def _estimate(self, flat: np.ndarray) -> tuple[Any, Any]:
        values = flat.reshape(*self._draws.shape, -1).astype(np.float64)
        mean, variance = statistics.moments(values, self._draws.weights)
        if self._draws.weights is not None:
            weights = self._draws.weights[self._draws.weights > 0]
            square = np.square(weights) @ np.square(values[self._draws.weights > 0] - mean)
        elif self._dependence == "markov" and self._draws.shape[1] >= convergence.MIN_DRAWS:
            square = np.where(variance > 0, variance / convergence.mean_ess(values), 0.0)
        elif self._dependence == "particles":
            square = variance / self._report.info["ess"]
        else:
            square = variance / len(flat)
        if self._report.info.get("normalized") and self._log_weights is not None:
            ratios = np.exp(self._log_weights.astype(np.float64))[..., None]
            mean, variance = statistics.moments(np.where(ratios > 0, values, 0) * ratios, None)
            square = variance / len(flat)
        shape = flat.shape[1:]
        return scalar_or_array(mean.reshape(shape)), scalar_or_array(np.sqrt(square).reshape(shape))

    @property
    def _fitted(self) -> Fitted:
        draws, calibration = self._draws, self._report.calibration
        return Fitted(draws.for_prediction, draws.equally_weighted, self._linearised, calibration)

    def _content(self) -> Stored:
        return {
            "draws": self._values,
            "log_weights": self._log_weights,
            "sample_stats": self._sample_stats,
            "dependence": self._dependence,
            "linearised": self._linearised and self._linearised.content(),
        }

    def _describe(self) -> str:
        chains, draws = self._draws.shape
        if self._dependence == "markov":
            return f"{chains:,} chain{'s' * (chains > 1)} of {draws:,} draws"
        return f"{draws:,} {'weighted ' * (self._log_weights is not None)}draws"


def with_tuning(posterior: Posterior, tuning: Stored) -> Posterior:
    kept = {name: tuning[name] for name in ("metric", "bends")}
    return replace(posterior, _report=replace(posterior._report, tuning=kept))  # noqa: SLF001


def _by_name(found: Any) -> dict[str, np.ndarray]:
    named = found if isinstance(found, dict) else {LONE_NAME: found}
    if not all(isinstance(k, str) and isinstance(v, np.ndarray) for k, v in named.items()):
        raise ModelError("fn must return one array, or a dict of arrays by name.")
    return named
