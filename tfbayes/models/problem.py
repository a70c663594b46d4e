"""`Problem`: a log density with its parameters and data, as every inference method sees it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Generic, Literal, TypeVar

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Stored, Values
from tfbayes.assessment.loo import Scored
from tfbayes.data.encoder import rows_stand_alone
from tfbayes.data.rows import nests
from tfbayes.data.rows.nests import batch_of, length
from tfbayes.data.rows.rows import Rows
from tfbayes.diagnostics.remedies import Remedies
from tfbayes.diagnostics.verdict import Diagnostics, Doubt
from tfbayes.likelihoods.observations import Observations
from tfbayes.models.densities.density import Density
from tfbayes.models.parameters.layout import Layout
from tfbayes.prediction.forecast import DrawsForecast
from tfbayes.prediction.predictor import Predictor
from tfbayes.runtime.compiled.program import ProgramCache
from tfbayes.runtime.memory import require_memory

Kind = Literal[
    "density", "model", "regression with effects", "shrunk regression", "time series", "network"
]
Structure = TypeVar("Structure")

# Each round of candidate starts is shrunk towards the usual start by this factor, since the draws
# of a vague prior overflow.
_SPREADS = (1.0, 0.1, 1.0, 0.01, 1.0, 1.0)
_CANDIDATES_A_ROUND = 256


@dataclass(frozen=True, eq=False)
class Parameters:
    """A problem's unknowns. The prior's functions take the problem's constants last.

    Attributes:
        layout: The map between the named parameters and one flat, unconstrained vector.
        start: The flat point at which methods begin.
        log_prior: The log prior density of one point. `sample_prior` takes a count and a seed.
        is_fixed: The coordinates of `start` that a search among the prior's draws must keep.
        explain_start: Says why the density is not finite at given values, and what to do.
        judge_prior: For a prior that is an earlier result, gives a verdict from posterior draws.
        guesses: Flat points that may lie near other modes.
        may_swap: Whether a mode in which parameters have swapped values is a mere relabelling.
    """

    layout: Layout
    start: np.ndarray
    log_prior: Callable[[Values, Nest], tf.Tensor] | None = None
    sample_prior: Callable[[int, tf.Tensor, Nest], Values] | None = None
    is_fixed: np.ndarray | bool = True
    explain_start: Callable[[Values], str | None] = lambda values: None
    judge_prior: Callable[[Values], Diagnostics] | None = None
    guesses: Sequence[np.ndarray] = ()
    may_swap: bool = True

    @classmethod
    def of_prior(cls, prior: Any, layout: Layout, start: np.ndarray) -> "Parameters":
        """Those of a prior that has `log_prob` and `sample`, and needs no constants."""
        return cls(
            layout,
            start,
            lambda values, _: prior.log_prob(values),
            lambda count, seed, _: prior.sample(count, seed),
            is_fixed=False,
            judge_prior=getattr(prior, "judge_as_prior", None),
        )

    def near_start(self, distance: float = 0.0) -> Values:
        """Values at `distance` from the start, where a slope of zero would hide how x is used."""
        point = self.start + distance * np.cos(np.arange(self.layout.size) + 0.5)
        return self.layout.constrain(tf.constant(point, self.layout.dtype))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Problem(Generic[Structure]):
    """A log density over named parameters. Users hold it inside a `Target` or a `Model`.

    Attributes:
        kind: Chooses the engines, in the table of `methods/engines.py`.
        structure: The builder's own description of the model, for engines and files of its kind.
        description: The `repr`, which checkpoints also compare.
        log_prob: The unnormalised log density of constrained `(params, data)`.
        data: An argument of every program, so that new data of the same shapes need no compile.
        probe_data: What the start is checked on. A few weighted rows may stand in for all.
        fingerprint: The tensors by which a checkpoint recognises the data.
        observations: None for a bare density, as is `predictor`.
        learned: Numbers that the builder chose from the data, such as prior scales, for files.
        restore: Builds the problem again with such numbers from a file.
        seeks_modes: Whether methods look for other modes. Not if it is known to have one.
        own_modes: Finds the modes that the builder knows where to look for, as a list of `Mode`.
        refine: Gives the problem in better coordinates, if those are too costly to find unasked.
        check: Makes the checks that wait for the first method, and gives the checked problem.
        check_priors: Judges any default priors, from posterior draws with one leading axis.
        remedies: The advice that errors and verdicts give for this kind of problem.
        doubts: Faults found while building the problem. Every verdict starts with these.
        refusal: Why no method may run on it, if none may. It can still load a result.
        cache: The compiled programs, which the same problem on other data shares.
        memo: What is costly to work out from this problem's own data, by key.
    """

    kind: Kind
    structure: Structure
    description: str
    parameters: Parameters
    log_prob: Callable[[Any, Nest], tf.Tensor]
    is_batched: bool = False
    data: Nest = ()
    probe_data: Nest = ()
    fingerprint: Nest = ()
    observations: Observations | None = None
    predictor: Predictor | None = None
    learned: Stored = None
    restore: "Callable[[Stored], Problem[Structure]] | None" = None
    check: "Callable[[Problem[Structure]], Problem[Structure]] | None" = None
    refine: "Callable[[Problem[Structure]], Problem[Structure]] | None" = None
    seeks_modes: bool = True
    own_modes: "Callable[[Problem[Structure]], list] | None" = None
    check_priors: Callable[[Values], Diagnostics] | None = None
    remedies: Remedies
    doubts: tuple[Doubt, ...] = ()
    refusal: str | None = None
    cache: ProgramCache
    memo: ProgramCache = field(default_factory=ProgramCache, init=False)

    @property
    def layout(self) -> Layout:
        return self.parameters.layout

    @property
    def start(self) -> np.ndarray:
        return self.parameters.start

    @property
    def dtype(self) -> tf.DType:
        return self.layout.dtype

    @property
    def observed(self) -> Observations:
        """`observations`, for code that only a `Model` reaches."""
        assert self.observations
        return self.observations

    @property
    def num_rows(self) -> int:
        return self.observed.rows.count

    @property
    def is_streamed(self) -> bool:
        """Whether the rows are too many to hold, so that `data` has only a weighted sample."""
        return bool(self.observations and self.observations.rows.source)

    @property
    def cost(self) -> int:
        """About how many numbers one evaluation of the density computes, on all rows."""
        cost = self.density().cost
        return cost * self.num_rows // length(self.data["y"]) if self.is_streamed else cost

    @property
    def data_shapes(self) -> tuple:
        return tuple((tuple(part.shape), part.dtype) for part in tf.nest.flatten(self.data))

    def density(self) -> Density:
        """The log density of flat points, checked once for each shape of data."""
        arguments = self.log_prob, self.layout, self.start, self.data, self.is_batched
        make = partial(Density, *arguments, is_network=self.kind == "network")
        return self.cache.get(("density", self.data_shapes), make)

    def checked(self) -> "Problem[Structure]":
        if self.check is None:
            return self
        return self.memo.get("checked", partial(self.check, replace(self, check=None)))

    def refined(self) -> "Problem[Structure]":
        return self.memo.get("refined", partial(self.refine, self)) if self.refine else self

    def with_parameters(self, **changes: Nest) -> "Problem[Structure]":
        return replace(self, parameters=replace(self.parameters, **changes))

    def sample_prior(self, count: int, seed: tf.Tensor) -> Values:
        assert self.parameters.sample_prior
        constants = self.data["constants"] if self.observations else ()
        return self.parameters.sample_prior(count, seed, constants)

    def other_starts(self) -> Iterator[np.ndarray]:
        """Batches of flat points to try, should `start` have no density or no gradient."""
        is_fixed, start = self.parameters.is_fixed, self.start
        for index, spread in enumerate(() if np.all(is_fixed) else _SPREADS):
            values = self.sample_prior(_CANDIDATES_A_ROUND, tf.constant((1, index)))
            draws = self.layout.unconstrain(values).numpy()
            points = np.where(is_fixed, start, start + spread * (draws - start))
            yield points[np.isfinite(points).all(axis=1)]

    def in_memory(self) -> "Problem[Structure]":
        """The same problem with all its rows held, and not streamed."""
        return self.memo.get("in memory", self._held) if self.is_streamed else self

    def _held(self) -> "Problem[Structure]":
        what = "This method needs all rows at once, and holding the dataset"
        remedy = 'Use fit_laplace, fit_vi with a batch_size, or sample with method="stochastic".'
        require_memory(3.0 * nests.row_bytes(batch_of(self.data)) * self.num_rows, what, remedy)
        rows = tf.nest.map_structure(lambda *each: tf.concat(each, 0), *self.observed.rows.parts())
        observations = replace(self.observed, rows=Rows(rows))
        return replace(self, observations=observations, data=observations.data)

    def scored(self) -> Scored:
        """What the rows' pointwise scores are of, which must agree for models to be compared."""
        assert self.predictor
        observed = self.in_memory().observed
        rows = batch_of(observed.data)
        point = {name: value[None].numpy() for name, value in self.parameters.near_start().items()}
        # Like soft labels, these are a part of the response that compared models must share.
        bounds = np.transpose([rows[key] for key in ("upper", "entry") if key in rows])
        y, soft_labels = rows["y"].numpy(), np.asarray(rows.get("soft_labels", bounds))
        kinds = DrawsForecast(observed.likelihood, point, None, rows["x"]).is_probability(y)
        weights, sides = nests.row_weights(rows), nests.censored_sides(rows)
        scored = Scored(self.predictor.observed(y), weights, sides, kinds, soft_labels)
        return scored._replace(is_by_blocks=not self.predictor.has_pointwise)

    @cached_property
    def is_separable(self) -> bool:
        """Whether the likelihood can be computed on a part of the rows at a time."""
        if self.observations is None:
            return False
        rows, likelihood = batch_of(self.data), self.observations.likelihood
        values = self.parameters.near_start(0.1)

        def log_likelihoods(places: np.ndarray) -> tf.Tensor:
            return likelihood.log_prob(values, self.data | nests.take(rows, places))

        try:
            return rows_stand_alone(log_likelihoods, min(length(rows), likelihood.most_rows), True)
        except (ValueError, IndexError, tf.errors.OpError):  # It closes over a value for each row.
            return False

    def __repr__(self) -> str:
        return self.description


def describe(name: str, layout: Layout) -> str:
    shapes = ", ".join(f"{key}: {shape}" for key, shape in layout.schema.shapes.items())
    return f"{name}({shapes}; {layout.dtype.name})"


def model_problem(
    parameters: Parameters, predictor: Predictor, **others: Nest
) -> Problem[Structure]:
    """The problem whose density is a prior times a likelihood for each row."""
    layout, log_prior = parameters.layout, parameters.log_prior
    observations = predictor.observations
    likelihood, data, source = observations.likelihood, observations.data, observations.rows.source
    assert log_prior
    nests.require_some_weight(nests.row_weights(batch_of(data)))

    def log_prob(params: Any, data: Nest) -> tf.Tensor:
        values = layout.schema.unpack(params)
        total = tf.cast(tf.reduce_sum(likelihood.log_prob(values, data)), layout.dtype)
        return log_prior(values, data["constants"]) + data.get("weight", 1) * total

    fingerprint = tf.constant(source.fingerprint) if source else data
    fields: Nest = {"data": data, "probe_data": data, "fingerprint": fingerprint}
    fields |= {"observations": observations, "predictor": predictor, "cache": likelihood.cache}
    fields |= {"check_priors": parameters.judge_prior, "log_prob": log_prob}
    return Problem(parameters=parameters, **fields | others)
