"""One step of variational inference, as a stepper for the runner.

The variational family is fitted in whitened coordinates z, with x = loc + scale z, so one learning
rate suits a posterior of any location and scale.
"""

import json
from functools import partial
from typing import Any

import tensorflow as tf

from tfbayes.annotations import Nest
from tfbayes.inference.core.batches import anchored, mini_batch
from tfbayes.inference.core.run import Run
from tfbayes.ops import random
from tfbayes.ops.vi.families import FullRank, MeanField, VariationalFamily
from tfbayes.ops.vi.optimizer import PureOptimizer
from tfbayes.ops.vi.variational import loss_and_gradient
from tfbayes.runtime.block import Records, State, Stepper, capacity_for

MAX_TRACKED = 64


def describe_optimizer(optimizer: Any) -> str:
    config = {key: value for key, value in optimizer.get_config().items() if key != "name"}
    return type(optimizer).__name__ + json.dumps(config, sort_keys=True, default=repr)


def vi_stepper(
    run: Run,
    family: VariationalFamily,
    optimizer: Any,
    size: int,
    num_draws: int,
    batch_size: int | None,
    path_only: bool,
) -> tuple[Stepper, PureOptimizer]:
    """A step of `optimizer` on `size` parameters. The draws and the batch are one replica's."""
    density, dim, dtype = run.density, run.dim, run.dtype
    replicas = run.num_parts
    name = describe_optimizer(optimizer)
    pure = run.cache.get(("optimizer", name, size), lambda: PureOptimizer(optimizer, size, dtype))
    capacity = capacity_for(num_draws * dim + 2 * min(dim, MAX_TRACKED), 2**13)

    def noise(seed: tf.Tensor, *_: Nest) -> tf.Tensor:
        return random.normal([capacity, num_draws, dim], seed, dtype)

    def step(state: State, shared: Nest, noise: tf.Tensor) -> tuple[State, Records]:
        loc, scale = shared["loc"], shared["scale"]
        data = shared["data"]
        if batch_size is not None:
            data = mini_batch(data, shared["order"], state["cursor"][0], batch_size)
        if "temperature" in shared:
            data = {**data, "weight": data.get("weight", 1) / shared["temperature"]}

        evaluate = density.values_and_gradients
        if "anchor" in shared:
            evaluate = partial(anchored, evaluate, shared["anchor"], shared["slope"])

        def whitened(points: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            values, gradients = evaluate(loc + stretch(points, scale), data)
            return values, whiten_gradients(gradients, scale)

        before = state["parameters"][0]
        loss, gradient, finite = loss_and_gradient(whitened, family, before, noise, path_only)
        slots = sorted(key for key in state if key.startswith("slot"))
        moved, values = pure.apply([state[key][0] for key in slots], gradient, before)
        after = before + shared["damping"] * tf.cast(finite, dtype) * (moved - before)
        state = state | {key: value[None] for key, value in zip(slots, values, strict=True)}
        state |= {"parameters": after[None], "total": state["total"] + tf.cast(after, tf.float64)}
        if batch_size:
            state["cursor"] += batch_size * replicas
        loss = tf.where(finite, loss, tf.constant(float("nan"), dtype))
        # One record, since XLA fuses a loop only if it carries very few tensors.
        return state, {"row": tf.concat([[loss], *_tracked(family, before, loc, scale)], 0)[None]}

    share = 1 if batch_size is None else batch_size / run.data["y"].shape[0]
    cost = num_draws * density.cost * share + 20 * size
    key = ("vi", family, name, num_draws, batch_size, path_only, replicas, run.problem.is_streamed)
    return Stepper(key, noise, step, capacity, cost, replicas), pure


def stretch(points: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    return points * scale if scale.shape.rank == 1 else tf.matmul(points, scale, transpose_b=True)


def whiten_gradients(gradients: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    return gradients * scale if scale.shape.rank == 1 else tf.matmul(gradients, scale)


def _tracked(
    family: VariationalFamily, parameters: tf.Tensor, loc: tf.Tensor, scale: tf.Tensor
) -> list:
    """What the history shows: a Gaussian's first means and sds, or else the first parameters."""
    if not isinstance(family, MeanField | FullRank):
        return [parameters[:MAX_TRACKED]]
    inner_loc, inner_scale = family.loc_and_scale(parameters)
    is_diagonal = scale.shape.rank == 1
    sd = scale * inner_scale if is_diagonal else tf.norm(scale[:MAX_TRACKED] @ inner_scale, axis=1)
    return [(loc + stretch(inner_loc[None], scale)[0])[:MAX_TRACKED], sd[:MAX_TRACKED]]
