"""Monte Carlo integration in constant memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes import options
from tfbayes.annotations import Nest, Values
from tfbayes.diagnostics import checks
from tfbayes.diagnostics.verdict import announce
from tfbayes.errors import ModelError
from tfbayes.inference.weighted.running_mean import RunningMean
from tfbayes.models.parameters.distributions import Independent, Named
from tfbayes.ops import quasi as sobol
from tfbayes.results.estimate import Estimate
from tfbayes.runtime import seeds
from tfbayes.runtime.block import Records, State, Stepper
from tfbayes.runtime.compiled.batching import UserFunction
from tfbayes.runtime.compiled.program import ProgramCache
from tfbayes.runtime.progress import Progress
from tfbayes.runtime.replicas import Replicas
from tfbayes.runtime.runner import Runner

_REPLICATES = 32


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
    most = max(min(2**24 // function.cost, 2**18 // named.schema.size), _REPLICATES)
    size = 1 << min(most.bit_length() - 1, max((num_draws - 1).bit_length(), 5))
    steps = -(-num_draws // size)
    batched = function.over_batch()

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
