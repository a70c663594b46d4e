"""Monte Carlo integration in constant memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.stats
import tensorflow as tf

from tfbayes import options
from tfbayes.annotations import Nest, Values
from tfbayes.diagnostics import checks, statistics
from tfbayes.diagnostics.verdict import Diagnostics, Doubt, announce
from tfbayes.errors import ModelError
from tfbayes.models.parameters.distributions import Independent, Named
from tfbayes.ops import quasi as sobol
from tfbayes.results.estimate import Estimate
from tfbayes.runtime import seeds
from tfbayes.runtime.block import Records, State, Stepper
from tfbayes.runtime.compiled.batching import UserFunction
from tfbayes.runtime.compiled.program import ProgramCache
from tfbayes.runtime.compiled.randomness import in_turn
from tfbayes.runtime.progress import Progress
from tfbayes.runtime.replicas import Replicas
from tfbayes.runtime.runner import Runner

_REPLICATES = 32
_TAIL_DRAWS = 2**18
_MIN_EFFECTIVE = 30


@in_turn
def estimate_mean(
    method: str,
    fn: Callable[[Any], Any],
    named: Named,
    weight: Callable[[Values], tf.Tensor] | None,
    num_draws: int,
    quasi: bool,
    seed: Any,
    progress: bool | None,
    jit_compile: bool | None,
) -> Estimate:
    num_draws = options.count("num_draws", num_draws, 2)
    example = named.schema.pack(named.sample(None, tf.constant([0, 0])))
    function = UserFunction(fn, example, name="fn")
    function.rehearse(example)
    batched = function.over_draws(seed)
    if function.draws_in_graph and jit_compile is None:
        jit_compile = False  # XLA would ignore the seed of its random ops.
    most = max(min(2**24 // function.cost, 2**18 // named.schema.size), _REPLICATES)
    size = 1 << min(most.bit_length() - 1, max((num_draws - 1).bit_length(), 5))
    steps = -(-num_draws // size)

    def random_points(seed: tf.Tensor, *_: Nest) -> Values:
        return {name: part[None] for name, part in named.sample(size, seed).items()}

    def step(state: State, shared: Nest, points: Values) -> tuple[State, Records]:
        outputs = tf.nest.flatten(batched(named.schema.pack(points)))
        values = tf.concat([tf.reshape(tf.cast(v, tf.float64), [size, -1]) for v in outputs], 1)
        if weight is not None:
            values = tf.math.multiply_no_nan(values, weight(points)[:, None])
        return state, {"values": values}

    draw = _quasi_points(named, size, steps) if quasi else random_points
    stepper = Stepper((method,), draw, step, 1, size * function.cost)
    root, bar = seeds.root_seed(seed), Progress(method, options.flag("progress", progress))
    runner = Runner(ProgramCache(), root, bar, options.flag("jit_compile", jit_compile), Replicas())
    mean = RunningMean(size * steps if quasi else num_draws, _REPLICATES if quasi else 0)
    bar.begin("drawing", size * steps, "draw")
    try:
        with function.seeded(seed):
            for batch in runner.stream(stepper, seeds.derive(root, 0)[0], steps):
                mean.add(batch["values"][0])
                bar.advance(size)
    finally:
        bar.close()
    estimate = mean.estimate(function.outputs, checks.broadcast(function.broadcast, "fn"))
    announce(estimate.diagnostics)
    return estimate


def _quasi_points(named: Named, size: int, steps: int) -> Callable[..., Values]:
    each, schema = size // _REPLICATES, named.schema
    if not isinstance(named, Independent) or each * steps > 2**29 or schema.size > sobol.MAX_DIM:
        raise ModelError(
            f"quasi=True needs independent parts, at most {sobol.MAX_DIM:,} dimensions and at most "
            "2^34 draws. Leave quasi out."
        )

    def draw(_: tf.Tensor, run_seed: tf.Tensor, block: tf.Tensor) -> Values:
        cube = sobol.shifted_sobol(schema.size, each, block, steps, _REPLICATES, run_seed)
        parts = tf.split(cube, [int(np.prod(shape)) for shape in schema.shapes.values()], 1)
        return {
            name: sobol.from_unit_cube(named.parts[name], tf.reshape(part, [size, *shape]))[None]
            for part, (name, shape) in zip(parts, schema.shapes.items(), strict=True)
        }

    return draw


class RunningMean:
    """The mean of `count` rows. For quasi-Monte Carlo, each batch has `replicates` equal groups."""

    def __init__(self, count: int, replicates: int) -> None:
        self._count, self._replicates = count, replicates
        self._seen = self._invalid = 0
        self._origin = self._sums = self._squares = np.zeros(())
        self._sizes: list[np.ndarray] = []

    def add(self, values: np.ndarray) -> None:
        values = values[: self._count - self._seen]
        if not np.isfinite(values.sum()):
            finite = np.isfinite(values)
            self._invalid += int((~finite).any(axis=1).sum())
            values = np.where(finite, values, 0.0)
        if not self._seen:  # Sums about a typical value keep a small spread's precision.
            self._origin = np.median(values, axis=0)
        offsets = values - self._origin
        groups = offsets.reshape(self._replicates or 1, -1, values.shape[1])
        self._sums = self._sums + groups.sum(axis=1)
        self._squares = self._squares + np.einsum("ij,ij->j", offsets, offsets)
        if self._seen < _TAIL_DRAWS:
            self._sizes.append(np.abs(offsets).max(axis=1))
        self._seen += len(values)

    def estimate(self, outputs: Nest, doubts: Sequence[Doubt] = ()) -> Estimate:
        """The result, in the structure of the specs in `outputs`. `doubts` join its verdict."""
        count, groups = self._seen, self._replicates
        offset = self._sums.sum(axis=0) / count
        error = np.sqrt(np.maximum(self._squares / count - offset**2, 0) / (count - 1))
        if groups:
            # Widened, so that the normal's 95% interval is the t's.
            widening = scipy.stats.t.ppf(0.975, groups - 1) / 1.96
            error = widening * (self._sums * groups / count).std(axis=0, ddof=1) / np.sqrt(groups)
        shapes = [tuple(spec.shape) for spec in tf.nest.flatten(outputs)]
        edges = np.cumsum([int(np.prod(shape)) for shape in shapes])[:-1]

        def structured(flat: np.ndarray) -> Nest:
            parts = zip(np.split(flat, edges), shapes, strict=True)
            return tf.nest.pack_sequence_as(outputs, [part.reshape(s)[()] for part, s in parts])

        diagnostics = Diagnostics((*doubts, *self._doubts()))
        return Estimate(structured(self._origin + offset), structured(error), diagnostics)

    def _doubts(self) -> list[Doubt]:
        if self._invalid:
            sentence = (
                f"fn was NaN or infinite at {self._invalid:,} points, which were counted as 0. "
                "Narrow the region to where it is defined."
            )
            return [Doubt("invalid_values", sentence)]
        sizes = np.concatenate(self._sizes)
        if sizes.max() <= 1e-5 * np.abs(self._origin).max() > 0:
            return []
        effective = sizes.sum() ** 2 / max(np.square(sizes).sum(), 1e-300) * self._seen / len(sizes)
        if effective < _MIN_EFFECTIVE:
            sentence = (
                f"Only about {effective:.0f} of the points carry the estimate, so its standard "
                "error cannot be trusted. Raise num_draws, or draw more often where fn is large."
            )
            return [Doubt("few_points", sentence)]
        # Few distinct values, as of an indicator or a count, have no tail to fit.
        tail = sizes[sizes > np.quantile(sizes, 1 - min(0.2, 3 / len(sizes) ** 0.5))]
        if len(tail) < 25 or len(np.unique(tail)) < len(tail) / 2:
            return []
        return checks.heavy_tail(statistics.pareto_k(np.log(tail), len(sizes)), 0.0, "values")
