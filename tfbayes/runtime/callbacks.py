"""Keras callbacks on a run. Each block of steps is an epoch of one batch."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from tfbayes.errors import ModelError
from tfbayes.ops.keras_backend import keras_for

# By its key in the logs: a record of the steps, and how a block of it becomes one number.
Measures = Mapping[str, tuple[str, Callable[[np.ndarray], Any]]]

OF_GIBBS_CHAINS: Measures = {"loss": ("lp", lambda lp: -lp.mean(dtype=float))}
OF_METROPOLIS: Measures = {**OF_GIBBS_CHAINS, "acceptance_rate": ("acceptance_rate", np.mean)}
OF_GRADIENT_CHAINS: Measures = {
    **OF_METROPOLIS,
    "step_size": ("step_size", np.mean),
    "divergences": ("diverging", np.sum),
}
# These never evaluate the density of all rows.
OF_MINI_BATCH_CHAINS: Measures = {"position_rms": ("position", lambda k: np.sqrt(np.mean(k * k)))}
OF_VI: Measures = {"loss": ("row", lambda k: np.ma.masked_invalid(k[..., 0]).mean(dtype=float))}

_ACT_ON_A_MODEL = (
    "BackupAndRestore",
    "EarlyStopping",
    "LearningRateScheduler",
    "ModelCheckpoint",
    "OrbaxCheckpoint",
    "ProgbarLogger",
    "ReduceLROnPlateau",
    "SwapEMAWeights",
    "TerminateOnNaN",
)
_ONLY_WATCH = (
    "Callbacks can only watch this run, which has no Keras model to read, change or stop. Use the "
    "method's own options instead, such as checkpoint, progress, target_ess or num_steps."
)


class Callbacks:
    """The user's callbacks, checked. With none, its methods do nothing and Keras is not needed."""

    def __init__(self, given: Any = None, measures: Measures | None = None) -> None:
        self._measures, self._epoch, self._steps = measures or {}, 0, 0
        self._logs: dict[str, float] = {}
        self._each = [] if given is None else _checked(given)

    def watch(self, measures: Measures) -> None:
        self._measures = measures

    def begin(self) -> None:
        for each in self._each:
            each.set_model(_NoModel())
            each.set_params({"verbose": 0, "epochs": None, "steps": 1})
        self._call("on_train_begin", {})

    def after_block(self, records: dict[str, list[np.ndarray]], steps: int, kept: bool) -> None:
        """`records` are by replica. `kept` is false in warm-up."""
        if not self._each or any(name not in records for name, _ in self._measures.values()):
            return
        self._steps += steps
        parts = {name: np.concatenate(records[name], 1) for name, _ in self._measures.values()}
        if not all(each.size for each in parts.values()):  # Thinning has kept none of its steps.
            return
        with np.errstate(all="ignore"):
            found = {
                key: np.ma.filled(of(parts[k]), np.nan) for key, (k, of) in self._measures.items()
            }
        self._logs = {key: float(value) for key, value in found.items()}
        self._logs |= {"step": self._steps, "warm_up": int(not kept)}
        self._call("on_epoch_begin", self._epoch, {})
        self._call("on_train_batch_begin", 0, {})
        self._call("on_train_batch_end", 0, dict(self._logs))
        self._call("on_epoch_end", self._epoch, dict(self._logs))
        self._epoch += 1

    def end(self) -> None:
        self._call("on_train_end", dict(self._logs))

    def _call(self, hook: str, *arguments: Any) -> None:
        for each in self._each:
            getattr(each, hook)(*arguments)


class _LacksAModel(ModelError, AttributeError):
    """So that `hasattr` on the model gives False."""


class _NoModel:
    """Stands where a callback expects the model that is being trained."""

    optimizer, stop_training = None, False

    def __getattr__(self, name: str) -> NoReturn:
        raise _LacksAModel(f"A callback uses model.{name}. {_ONLY_WATCH}")

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise ModelError(f"A callback sets model.{name}. {_ONLY_WATCH}")


def _checked(given: Any) -> list[Any]:
    kinds = keras_for("callbacks").callbacks
    found = list(given) if isinstance(given, list | tuple) else [given]
    acting = tuple(getattr(kinds, name) for name in _ACT_ON_A_MODEL if hasattr(kinds, name))
    for each in found:
        if not isinstance(each, kinds.Callback):
            raise ModelError(
                f"callbacks must be Keras callbacks, not {each!r}. Wrap a function in "
                "keras.callbacks.LambdaCallback(on_epoch_end=...)."
            )
        if isinstance(each, acting):
            raise ModelError(f"{type(each).__name__} does not apply. {_ONLY_WATCH}")
        for option in ("histogram_freq", "embeddings_freq", "write_steps_per_second"):
            if isinstance(each, kinds.TensorBoard) and getattr(each, option):
                raise ModelError(f"TensorBoard's {option} needs a Keras model. Leave it out.")
    return found
