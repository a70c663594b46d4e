"""Naive dense algebra on a network's Jacobian, which is taken one output of one row at a time."""

import warnings

import numpy as np
import tensorflow as tf

from tfbayes import InferenceWarning


def update(fit, x, y, **more):
    with warnings.catch_warnings(action="ignore", category=InferenceWarning):
        return fit.update(x, y, **more)


def jacobian(network, x, variables=None):
    """The outputs as [row, output], and their slopes as [row, output, weight]."""
    variables = variables or network.trainable_weights

    @tf.function(autograph=False)
    def of_output(row, place):
        with tf.GradientTape() as tape:
            output = tf.reshape(network(row), [-1])[place]
        slopes = tape.gradient(output, [each.value for each in variables])
        return tf.concat([tf.reshape(tf.convert_to_tensor(k), [-1]) for k in slopes], 0)

    outputs = network(x).numpy().reshape(len(x), -1).astype(float)
    places = [*map(tf.constant, range(outputs.shape[1]))]
    slopes = [[of_output(row[None], place).numpy() for place in places] for row in x]
    return outputs, np.array(slopes, float)


def covariance(slopes, noise, prior):
    flat = (slopes / np.reshape(noise, (-1, 1))).reshape(-1, slopes.shape[-1])
    return np.linalg.inv(flat.T @ flat + np.eye(flat.shape[1]) / prior**2)


def variances(slopes, covariance):
    return np.sum((slopes @ covariance) * slopes, -1)


def flat(values):
    return np.concatenate([value for name, value in values.items() if "." in name], None)
