"""What a `Posterior` and an `Approximation` have in common."""

import contextlib
import html
import os
from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tfbayes import options
from tfbayes.annotations import Nest, Stored
from tfbayes.assessment.cross_validation import with_refits
from tfbayes.assessment.loo import NUM_DRAWS, Assessable, LeaveOneOut, Scored, assembled, reweighted
from tfbayes.data.rows.nests import batch_of
from tfbayes.data.views import read_only, scalar_or_array, without_mathematics
from tfbayes.diagnostics.verdict import Diagnostics, combined
from tfbayes.errors import ModelError
from tfbayes.models.problem import Problem
from tfbayes.prediction.predictive import Predictive
from tfbayes.prediction.predictor import Fitted, Predictor, Serving
from tfbayes.results.answers.members import Answers
from tfbayes.results.distribution import Fittable
from tfbayes.results.draws import DrawSet
from tfbayes.results.estimate import Estimate
from tfbayes.results.plots import kinds
from tfbayes.results.plots.request import Request
from tfbayes.results.refits import refit_of
from tfbayes.results.report import POOL, Report
from tfbayes.results.updates import Updatable
from tfbayes.runtime import archive
from tfbayes.runtime.pickling import Picklable
from tfbayes.runtime.progress import Progress
from tfbayes.runtime.replicas import replicas_of

_ROWS_SHOWN, _SHORT = 20, 6
_SERVED_DRAWS, _JUDGED_DRAWS = 200, 400


class Result(Picklable, Answers, Assessable, Fittable, Updatable):
    _report: Report

    @property
    def diagnostics(self) -> Diagnostics:
        """The run's verdict: `ok`, or else the `problems` as sentences and their stable `codes`."""
        return self._report.diagnostics

    @property
    def info(self) -> dict[str, Any]:
        """Facts about the run, such as `acceptance_rate`, `ess`, `pareto_k` or `num_gradients`."""
        return read_only(self._report.info)

    @property
    def log_evidence(self) -> Estimate | None:
        """The log of the target's normalising constant, where the method estimates it."""
        return self._report.log_evidence

    def mean(self) -> Any:
        """The posterior mean, in the structure of the parameters."""
        return self._structured(self._moments[0])

    def variance(self) -> Any:
        """The posterior variance of each value, in the structure of the parameters."""
        return self._structured(self._moments[1])

    def summary(self, names: Any = None, *, prob: float = 0.9) -> pd.DataFrame:
        """A table with a row for each value: mean, sd, quantiles, and the method's own statistics.

        Args:
            names: Parameters, or labels of rows. By default all.
            prob: The probability between the outer quantiles.
        """
        chosen = slice(None) if names is None else self._report.schema.find(names)
        return self._table(chosen, options.probability("prob", prob)).assign(**self._errors(chosen))

    def _table(self, chosen: slice | list[int], prob: float) -> pd.DataFrame:
        schema, levels = self._report.schema, np.array([1 - prob, 1, 1 + prob]) / 2
        mean, variance = (each[chosen] for each in self._moments)
        names = [f"{round(100 * level, 6):g}%" for level in levels]
        quantiles = dict(zip(names, self._quantiles(levels, chosen), strict=True))
        labels = [schema.label(index) for index in np.arange(schema.size)[chosen]]
        return pd.DataFrame({"mean": mean, "sd": np.sqrt(variance), **quantiles}, labels)

    def loo(
        self, refit: bool = False, *, seed: Any = None, progress: bool | None = None
    ) -> LeaveOneOut:
        """Leave-one-out cross-validation, estimated from up to 4,000 draws.

        A row with a weight above 1 counts as that many copies, of which one is left out.

        Args:
            refit: Whether to fit again without each row whose Pareto k is too high, by the result's
                own method and options. `seed` and `progress` are for those fits.
        """
        problem, predictor = self._model("cross-validate")
        bar = Progress("loo", options.flag("progress", progress))
        again = refit_of(self._report, seed) if options.flag("refit", refit) else None
        observed, fitted, scored = problem.in_memory().observed, self._fitted, problem.scored()
        rows, draws = batch_of(observed.data), fitted.equal_draws(NUM_DRAWS)
        values = reweighted(predictor.left_out(fitted, draws, rows), scored.weights)
        of_refits = Diagnostics()
        if again:
            with contextlib.closing(bar):
                values, of_refits = with_refits(again, values, scored.weights, bar)
        return assembled(values, scored, observed.index, self.diagnostics, of_refits)

    def _scored(self) -> Scored:
        return self._model("cross-validate")[0].scored()

    def predict(
        self,
        x: Any,
        *,
        groups: bool = True,
        new_groups: bool = False,
        num_draws: int | None = None,
        strategy: Any = None,
    ) -> Predictive:
        """The posterior predictive at the rows `x`.

        Args:
            x: In the form that the model was given, or a dataset, whose labels are ignored.
            groups: False gives the population's prediction, with a regression's group effects at 0.
                Its groups' columns are then not needed.
            new_groups: For `regression`: whether a group that was not in the data gets effects
                drawn from the population. If its column is left out, and x has no column that the
                data lacked, all rows are one new group.
            num_draws: The most draws to average over. By default a posterior's own, up to 20,000,
                or up to 4,000 of an approximation, and as few as 16 for a large network.
            strategy: A `tf.distribute.Strategy`, over whose replicas the rows are split. Means and
                variances are found at once. For all else, every worker must make the same calls.
        """
        report, count = self._report, options.optional_count("num_draws", num_draws, 2)
        predictor = self._predictor("predict", groups, new_groups)
        forecast = predictor.predict(self._fitted, x, count, replicas := replicas_of(strategy))
        if replicas.num_workers > 1:  # Find the moments now, so that one worker can ask alone.
            with contextlib.suppress(ModelError), np.errstate(invalid="ignore", over="ignore"):
                forecast.moments()
        return Predictive(forecast, x, report.diagnostics, report.calibration, predictor)

    def plot(
        self,
        kind: str | None = None,
        *,
        names: Any = None,
        prob: float = 0.9,
        ax: Any = None,
        data: bool | None = None,
        sort: bool | None = None,
        population: bool | None = None,
    ) -> Any:
        """Draw the result, and return the matplotlib figure.

        Args:
            kind: "density", "trace", "acceptance" or "history", and by default all of those that
                apply. "forest" shows intervals, and "pairs" draws against one another. For a
                `Model`, "check" sets the data beside replicates, and "effects" shows the mean of
                `y` along each predictor and interaction, for a typical row of no group.
                "components" shows what each term adds, along any times. "studies" is the forest
                plot of a meta-analysis.
            names: Parameters or rows of `summary`, and by default the first few. For "effects",
                predictors, or interactions such as "age:job", which has a line for each job.
            prob: The probability of the intervals.
            ax: Axes for each panel, or one, whose place the panels then share.
            data: For "effects", True adds the training rows.
            sort: For "forest", False keeps the values in their order, and not that of the medians.
            population: For "forest", True adds the population's level to each group's effects.
        """
        request = Request(names, options.probability("prob", prob), ax, self.diagnostics.ok)
        given = {"data": data, "sort": sort, "population": population}
        plotted = kinds.Plotted(
            self._report,
            lambda: self._draws,
            lambda: (self._model("plot its model")[1], self._fitted),
            self._quantiles,
            self._worth_showing,
        )
        return kinds.plot(plotted, kind, request, {k: options.flag(k, v) for k, v in given.items()})

    def to_keras(
        self,
        *,
        num_draws: int | None = None,
        interval: float | None = None,
        entropy: bool = False,
        sample: Any = None,
    ) -> Any:
        """Export a network's result as a Keras model of `[mean, variance]`, or of probabilities.

        Args:
            num_draws: The most draws to average over. By default 200, or as many as `predict` takes
                for a large network.
            interval: For numbers, adds the ends of the interval with this probability, to give
                `[mean, variance, low, high]`.
            entropy: For classes, gives `[probabilities, epistemic_entropy]`.
            sample: A seed. The model is then one drawn function, which gives the mean of `y` or the
                class probabilities, as `predict(x).mean_draws(1, seed=sample)[0]` does.
        """
        if sample is not None and (num_draws is not None or interval is not None or entropy):
            raise ModelError(
                "sample gives one function. Leave out num_draws, interval and entropy."
            )
        predictor = self._model("serve")[1]
        count = options.optional_count("num_draws", num_draws, 2)
        count = count or min(self._affordable_draws or _SERVED_DRAWS, _SERVED_DRAWS)
        interval = None if interval is None else options.probability("interval", interval)
        request = Serving(count, interval, bool(options.flag("entropy", entropy)), sample)
        return predictor.serve(self._fitted, request)

    def save(self, path: str | os.PathLike) -> None:
        """Write the result to one file, atomically. `tfbayes.load` reads it."""
        archive.write(path, type(self).__name__.lower(), self._report.stored() | self._content())

    @property
    def _affordable_draws(self) -> int | None:
        return None

    @property
    @abstractmethod
    def _draws(self) -> DrawSet:
        """The result's own draws, or fixed ones from a fitted distribution."""

    @property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance of each column."""
        return self._draws.moments

    def _quantiles(self, levels: np.ndarray, chosen: slice | list[int]) -> np.ndarray:
        """Quantiles of shape [level, chosen column]."""
        return self._draws.quantile(levels, chosen)

    def _errors(self, chosen: slice | list[int]) -> dict[str, np.ndarray]:
        """The summary's columns on Monte Carlo error."""
        return {}

    @abstractmethod
    def _content(self) -> Stored:
        """What `save` stores beside the report."""

    @abstractmethod
    def _describe(self) -> str: ...

    def _structured(self, columns: np.ndarray) -> Any:
        schema = self._report.schema
        values = schema.from_columns(read_only(columns))
        return schema.pack({name: scalar_or_array(value) for name, value in values.items()})

    def _model(self, action: str) -> tuple[Problem, Predictor]:
        problem = self._report.problem
        if self._report.method == POOL and action not in ("predict", "plot its model"):
            raise ModelError(
                f"To {action}, a result needs one table, and this one pools several. Ask each "
                "table's fit, and pool the answers, as in pool([fit.average() for fit in fits])."
            )
        if problem is None:
            raise ModelError(
                f"To {action}, load the result with its model: load(path, model=...). What derive "
                "returns has none, so use the result that it came from."
            )
        if problem.predictor is None:
            raise ModelError(
                f"To {action}, a result needs a likelihood, and a Target has none. Describe the "
                "problem with Model, regression, neural_network or joint_model. A pinned joint "
                "has one only if just one of its pins is an array."
            )
        return problem, problem.predictor

    def _worth_showing(self, most: int) -> list[int]:
        """Columns that vary, with long arrays last, and without half of a symmetric matrix."""
        schema, (mean, variance) = self._report.schema, self._moments
        varies = ~(variance <= np.square(1e-12 * mean))
        chosen: list[int] = []
        parameters = schema.from_columns(np.arange(schema.size)).values()
        for places in sorted(parameters, key=lambda k: k.size > _SHORT and k.size):
            is_mirrored = places.ndim == 2 and np.array_equal(mean[places], mean[places.T])
            places = places[np.triu_indices(len(places))] if is_mirrored else places.ravel()
            chosen += places[varies[places]][: most - len(chosen)].tolist()
        return chosen or [*range(min(most, schema.size))]

    def _overview(self) -> tuple[str, pd.DataFrame]:
        """A title and a table that are quick to make, however large the result is."""
        size, shown = self._report.schema.size, self._worth_showing(_ROWS_SHOWN)
        title = f"{type(self).__name__} from {self._report.method}: {self._describe()}"
        title += f" ({len(shown)} of {size:,} values)" if len(shown) < size else ""
        return title, self._table(shown, 0.9).drop(columns="50%")

    def __deepcopy__(self, memo: dict) -> "Result":
        return self  # A result is immutable, and its compiled programs cannot be copied.

    def __repr__(self) -> str:
        title, table = self._overview()
        return f"{title}\n{table.to_string(float_format='{:.4g}'.format)}\n{self.diagnostics}"

    def _repr_html_(self) -> str:
        title, table = self._overview()
        verdict = html.escape(str(self.diagnostics)).replace("\n", "<br>")
        body = table.to_html(float_format="{:.4g}".format)
        return without_mathematics(f"<b>{html.escape(title)}</b>{body}<p>{verdict}</p>")


def internals(result: Result) -> tuple[Report, Fitted]:
    """The private parts of a result that the rest of the library may use."""
    return result._report, result._fitted  # noqa: SLF001


def with_options(result: Nest, given: dict[str, Any]) -> Nest:
    """The result, recalling the options that its method was given."""
    return replace(result, _report=replace(result._report, options=given)) if given else result  # noqa: SLF001


def with_priors_checked(result: Nest) -> Nest:
    """The result, with a verdict that also says whether a default prior pulled against the data."""
    report = result._report  # noqa: SLF001 (its own module)
    if not (report.problem and report.problem.check_priors):
        return result
    draws = result._fitted.equal_draws(_JUDGED_DRAWS)  # noqa: SLF001
    verdict = combined(report.diagnostics, report.problem.check_priors(draws))
    evidence = report.log_evidence and replace(report.log_evidence, diagnostics=verdict)
    return replace(result, _report=replace(report, diagnostics=verdict, log_evidence=evidence))
