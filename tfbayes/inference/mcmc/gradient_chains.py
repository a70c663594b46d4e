"""Chains of HMC or NUTS. One program serves both warm-up and sampling."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Stored
from tfbayes.errors import ModelError
from tfbayes.inference.core.run import Run
from tfbayes.inference.core.start import state_at
from tfbayes.inference.mcmc import compiling
from tfbayes.inference.mcmc.chains import Chains, count_events
from tfbayes.inference.mcmc.geometry.metric_fit import MetricFit, MetricFitter
from tfbayes.inference.mcmc.moves import MOVES
from tfbayes.inference.mcmc.moves.move import MAX_STEPS, AdaptationSettings, Inputs, Move
from tfbayes.models.densities.for_chains import ChainDensity
from tfbayes.ops import random
from tfbayes.ops.batch import select
from tfbayes.ops.mcmc import chees
from tfbayes.ops.mcmc.hamiltonian import Point, ValueAndGradient
from tfbayes.ops.mcmc.metric import Metric, metric_from
from tfbayes.ops.mcmc.reparameterisation import Curve, Reparameterisation, Shear
from tfbayes.runtime.block import Records, State, Stepper, capacity_for

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class GradientChains(Chains):
    """Chains with a step size, a trajectory length, a mass matrix and any reparameterisation.

    Attributes:
        move: The name of the move in use. Under method="auto" it starts as "chees".
        scale: The sds of the diagonal inverse mass matrix, which the next fit falls back on.
        max_steps: The most gradients in a trajectory, whatever a window of warm-up allows.
        extra_warm_ups: How often signs of a funnel have sent the chains back to warm-up.
        is_light: Whether the steps still run as a plain graph, as they do until compiling pays.
    """

    COUNTED = ("acceptance", "gradients", "divergences", "invalid", "cut_off")
    TUNING_RECORDS = ("gradient", "log_length", "log_step")
    moves: Mapping[str, Move] = MOVES

    def __init__(
        self,
        run: Run,
        method: str,
        num_chains: int,
        fitter: MetricFitter,
        target_accept: float | None = None,
        replicas: int | None = None,
        density: ChainDensity | None = None,
        num_draws: int = 0,
    ) -> None:
        """`num_draws` is about how many steps each chain will take after its warm-up."""
        if run.split == "rows":
            density = _density_over_rows(run, num_chains)
        self._density = density or ChainDensity.plain(run.problem)
        replicas = replicas or run.num_replicas(num_chains, 4 * self._density.cost)
        super().__init__(run, num_chains, replicas)
        self.shared["centre"], self._num_draws = run.start, num_draws
        self.is_light, self._light_seconds = self._can_wait(), 0.0
        self.fitter, self.scale = fitter, np.ones(run.dim)
        self.max_steps = MAX_STEPS
        self.extra_warm_ups = 0
        self.target_accept = target_accept or AdaptationSettings().target_accept
        self.set_metric(fitter.diagonal(self.scale))
        self.set_adaptation()
        self._is_automatic = method == "auto"
        self.use("chees" if self._is_automatic else method)

    def place(self, positions: np.ndarray) -> None:
        self.state |= state_at(self.run, positions)

    def _can_wait(self) -> bool:
        """Whether the steps can begin as a plain graph."""
        run = self.run
        if self._density.flow:
            return not run.jit_compile and (run.replicas.on_cpu or run.jit_compile is False)
        is_open = run.jit_compile is None and not self._density.is_summed
        return is_open and run.density.has_small_loop and self._compiled_apart() is not None

    def _compiled_apart(self) -> ChainDensity | None:
        points = np.tile(self.run.start, (self.num_chains // self.replicas, 1))
        return self._density.compiled_apart(self.run.cache, points)

    def use(self, move: str) -> None:
        self.move = move
        density, problem = self._density, self.run.problem
        if density.flow:
            form = self.num_chains // self.replicas, self.is_light
            make = partial(density.hoisted, problem.cache, *form)
            density = problem.memo.get((density.key, *form), make)
        elif self.is_light:
            density = self._compiled_apart() or density
        self.shared["data"], self._num_ops = density.data, density.num_ops
        self.stepper = _stepper(self, density, is_shared=bool(self._density.flow))

    def advance(
        self, steps: int, thin: int = 1, omit: tuple[str, ...] = (), kept: bool = False
    ) -> Records:
        if self.is_light and self.run.jit_compile is None:
            self._compile_if_worthwhile(steps, is_drawing=kept)
        return super().advance(steps, thin, omit, kept)

    def _compile_if_worthwhile(self, steps: int, is_drawing: bool) -> None:
        """Go by the work that is ahead or, as that is unsure in warm-up, by what has been done."""
        if (flow := self._density.flow) and not flow.suits_xla:
            return
        is_curved = self.reparameterisation is not None
        sizes = self._num_ops, self.run.dim, self.num_chains // self.replicas
        each = compiling.saved_a_gradient(flow.work if flow else 0, *sizes, is_curved)
        most = AdaptationSettings(*self.shared["adaptation"]).max_steps
        length = min(self.length / self.step_size + 0.5, float(most))
        ahead = max(steps, self._num_draws) * length if is_drawing else self._num_draws * 2
        self._light_seconds += steps * length * each
        # Drawing goes on in rounds, each of which may be the last.
        saved = max(ahead * each, self._light_seconds / (1 + is_drawing))
        if saved > compiling.seconds_to_compile(self._num_ops, is_curved):
            self.is_light = False
            self.use(self.move)

    def use_delayed_rejection(self) -> bool:
        """Under method="auto", redo unstable trajectories in smaller steps. True if that is new."""
        if changes := self._is_automatic and self.move == "chees":
            self.use("delayed")
        return changes

    @property
    def reparameterisation(self) -> Reparameterisation | None:
        """The learned non-centring, if any. The mass matrix and centre are in its coordinates."""
        return self.shared.get("reparameterisation")

    def set_reparameterisation(self, change: Reparameterisation | None) -> None:
        self.shared.pop("reparameterisation", None)
        if change is not None:
            self.shared["reparameterisation"] = tf.nest.map_structure(self.run.cast, change)
        self.use(self.move)

    def tuning(self) -> dict[str, Stored]:
        return {
            "move": self.move,
            "metric": self.shared["metric"]._asdict(),
            "bends": self.reparameterisation and [k._asdict() for k in self.reparameterisation],
            "scale": self.scale,
            "centre": self.shared["centre"],
            "max_steps": self.max_steps,
            "target_accept": self.target_accept,
            "extra_warm_ups": self.extra_warm_ups,
            "is_light": self.is_light,
            "light_seconds": self._light_seconds,
        }

    def set_tuning(self, tuning: dict[str, Stored]) -> None:
        self.is_light &= tuning.get("is_light", True)
        self._light_seconds = tuning.get("light_seconds", 0.0)
        self.use(tuning["move"])
        self.set_metric(metric_from(tuning["metric"]))
        parts = tuning.get("bends")
        change = parts and Reparameterisation(Curve(**parts[0]), Shear(**parts[1]))
        self.set_reparameterisation(change)
        self.scale, self.shared["centre"] = tuning["scale"], tuning["centre"]
        self.max_steps, self.target_accept = tuning["max_steps"], tuning["target_accept"]
        self.extra_warm_ups = tuning.get("extra_warm_ups", 0)
        self.set_adaptation()

    def set_metric(self, metric: Metric) -> None:
        parts = (k.astype(np.int32) if k.dtype.kind == "i" else self.run.cast(k) for k in metric)
        self.shared["metric"] = type(metric)(*parts)

    def adopt(self, fit: MetricFit, centre: np.ndarray) -> None:
        self.scale, self.shared["centre"] = fit.scale, self.run.cast(centre)
        self.set_metric(fit.metric)

    @property
    def length(self) -> float:
        """The trajectory length. `state["length"]` holds each replica's `Inputs.length`."""
        return float(np.exp(self.state["length"][:, 0].mean()))

    def set_length(self, length: float) -> None:
        self.state["length"] = self.run.cast([[np.log(length), 0.0]] * self.replicas)

    @property
    def step_size(self) -> float:
        return float(np.exp(np.median(self.state["log_step"])))

    def set_step_size(self, step_size: float) -> None:
        self.state["log_step"] = self.run.cast(np.full(self.num_chains, np.log(step_size)))

    def set_adaptation(self, **settings: float) -> None:
        """Set fields of `AdaptationSettings`. The others get defaults, which adapt nothing."""
        settings["max_steps"] = min(settings.get("max_steps", MAX_STEPS), self.max_steps)
        chosen = AdaptationSettings(target_accept=self.target_accept, **settings)
        self.shared["adaptation"] = self.run.cast(chosen)

    def reset_counts(self) -> None:
        self.run.num_gradients += int(self.total("gradients"))
        super().reset_counts()

    def facts(self, kept: Records) -> dict[str, Stored]:
        """The entries of a result's `info` that describe the sampler and its cost."""
        return {
            "method": self.move,
            **self.run.split_facts,
            "acceptance_rate": self.total("acceptance") / self.num_transitions,
            "step_size": float(kept["step_size"].mean(dtype=np.float64)),
            "num_steps": self.num_steps,
            "num_gradients": self.run.num_gradients + int(self.total("gradients")),
            "num_divergences": int(self.total("divergences")),
            "num_invalid": int(self.total("invalid")),
        }


def _stepper(chains: GradientChains, density: ChainDensity, is_shared: bool) -> Stepper:
    # The program outlives this run, so it must not close over the chains or the density's data.
    dim, dtype = chains.run.dim, chains.run.dtype
    width = chains.num_chains // chains.replicas
    capacity, move = capacity_for(width * dim, 128), chains.moves[chains.move]
    with_value, gradient_only = density.values_and_gradients, density.gradient_only
    is_summed, parts = density.is_summed, _parts_in_use(chains)

    def noise(seed: tf.Tensor, *_: Nest) -> dict[str, tf.Tensor]:
        seeds = random.split(seed, 3)
        # Evenly spread jitter makes the cost of a block, and the tuning, less noisy.
        jitter = random.uniform([], seeds[0], dtype) + np.arange(capacity) * _GOLDEN_RATIO
        return {
            "jitter": jitter - tf.floor(jitter),
            "momentum": random.normal([capacity, width, dim], seeds[1], dtype),
            "choice": move.draw_choices(seeds[2], capacity, width, dtype),
        }

    def step(state: State, shared: Nest, noise: Nest) -> tuple[State, Records]:
        settings = AdaptationSettings(*tf.unstack(shared["adaptation"]))
        change, level = shared.get("reparameterisation"), state["log_prob"]
        change = getattr(change, parts[0]) if len(parts) == 1 else change

        def on_data(code: Callable) -> ValueAndGradient:
            def evaluate(points: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                values, gradients = code(points, shared["data"])
                # Measured from the chain's own level, a sum over any number of rows fits float32.
                return tf.cast(values - level, dtype) if is_summed else values, gradients

            return change.straightened(evaluate) if change else evaluate

        log_prob = tf.zeros(level.shape, dtype) if is_summed else level
        before = Point(state["position"], log_prob, state["gradient"])
        start = change.straighten(before) if change else before
        tuning = {"metric": shared["metric"], "centre": shared["centre"], "settings": settings}
        tuning |= {"log_step": state["log_step"], "length": state["length"]}
        tuning["memory"] = state.get("memory")
        cheaper = gradient_only and on_data(gradient_only)
        given = Inputs(on_data(with_value), point=start, gradient_only=cheaper, **tuning, **noise)
        point, report, length, extras, step_size, count, memory = move.transition(given)
        if change:  # A chain that stays must not drift by rounding.
            has_moved = tf.reduce_any(point.position != start.position, -1)
            point = select(has_moved, change.bend(point), before)
        if is_summed:
            point = point._replace(log_prob=level + tf.cast(point.log_prob, tf.float64))
            report = report._replace(energy=tf.cast(report.energy, tf.float64) - level)
        rate = report.acceptance_rate
        count = report.n_steps if count is None else count
        cut_off = tf.broadcast_to(tf.cast(count, dtype) >= settings.max_steps, rate.shape)
        events = (rate, report.n_steps, report.diverging, report.is_invalid, cut_off)
        record = {"position": point.position, "gradient": point.gradient, "lp": point.log_prob}
        used = tf.exp(state["log_step"]) if step_size is None else step_size
        record |= {**report._asdict(), **extras, "step_size": used, "log_step": state["log_step"]}
        del record["is_invalid"]
        log_length = tf.raw_ops.Slice(input=tf.reshape(length, [2]), begin=[0], size=[1])
        log_step = _tuned_log_step(state["log_step"], rate, log_length, settings)
        counts = count_events(state["counts"], *events)
        state = {**point._asdict(), "log_step": log_step, "length": length, "counts": counts}
        state |= {} if memory is None else {"memory": memory}
        return state, {**record, "log_length": log_length}

    key = chains.move, move, width, parts, density.key
    kind = {"is_collective": is_summed, "is_light": chains.is_light, "is_shared": is_shared}
    return Stepper(key, noise, step, capacity, 30 * width * density.cost, chains.replicas, **kind)


def _parts_in_use(chains: GradientChains) -> tuple[str, ...]:
    """Of the reparameterisation. A compiled program takes both, so that one serves every fit."""
    if (change := chains.reparameterisation) is None:
        return ()
    is_used = {"curve": change.curve.slopes.any(), "shear": change.shear.place.any()}
    return tuple(name for name, each in is_used.items() if each or not chains.is_light)


def _tuned_log_step(
    log_step: tf.Tensor, rate: tf.Tensor, log_length: tf.Tensor, settings: AdaptationSettings
) -> tf.Tensor:
    # An acceptance rate near 0 does not say how much too long the step is, so shrink it faster.
    alone = rate - tf.cast(rate < 1e-3, rate.dtype)
    signal = alone + settings.pooled * (chees.harmonic_mean(rate) - alone)
    tuned = log_step + settings.step_rate * (signal - settings.target_accept)
    # A step much longer than the whole trajectory is never taken, so nothing would limit it.
    tuned = tf.clip_by_value(tuned, -40.0, log_length + 0.2)
    return select(settings.step_rate > 0, tuned, log_step)


def _density_over_rows(run: Run, num_chains: int) -> ChainDensity:
    """For a run that is split by rows, whose start may have been checked on only a sample."""
    assert run.sums
    density = run.sums.for_chains(num_chains, run.probe["points"])
    log_prob = run.evaluate(run.start[None])
    if not np.isfinite(log_prob).all():
        raise ModelError(
            f"Over all rows, the log density is {log_prob[0]} at the starting point. Check that "
            f"every y lies in the likelihood's support, or {run.remedies.start}."
        )
    return density
