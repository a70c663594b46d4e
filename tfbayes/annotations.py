"""Names for the kinds of value that TensorFlow and JSON give no static type.

`Any` itself is kept for the values that users pass in and get back.
"""

from typing import Any, TypeAlias

import tensorflow_probability as tfp

Bijector: TypeAlias = tfp.bijectors.Bijector
Distribution: TypeAlias = tfp.distributions.Distribution
# A tensor or an array, or a dict, tuple or list of them, nested as `tf.nest` allows.
Nest: TypeAlias = Any
# What an archive holds: JSON values and arrays, in dicts and lists.
Stored: TypeAlias = Any
# Parameters by name, as tensors or arrays. They may have leading batch axes.
Values: TypeAlias = dict[str, Nest]
