"""The block of a parameter that the user has fixed."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Values

# Among the free coordinates: zeros in the shape of the batch.
BATCH = "\nbatch"


@dataclass(frozen=True, eq=False)
class Constant:
    """A parameter that always has this `value`, and so has no coordinates."""

    name: str
    value: np.ndarray

    def constrain(self, free: Values, earlier: Values) -> tuple[Values, Nest]:
        zeros = tf.expand_dims(free[BATCH], -1) if np.ndim(self.value) else free[BATCH]
        return {self.name: zeros + self.value}, 0.0

    def unconstrain(self, values: Values) -> Values:
        return {}
