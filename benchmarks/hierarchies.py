"""Hierarchical models on posteriordb's data, each a plain log density in its usual form."""

from functools import partial

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from benchmarks.posteriordb import ELECTION_GROUPS

tfd, tfb = tfp.distributions, tfp.bijectors

ZERO, ONE = np.float64(0), np.float64(1)


def _target(log_prob, data, shapes, positive, **constraints):
    init = {name: np.zeros(shape) for name, shape in shapes.items()} | dict.fromkeys(positive, ONE)
    init |= dict.fromkeys(constraints, ONE / 2)
    constraints |= dict.fromkeys(positive, tfb.Exp())
    return {"log_prob": log_prob, "init": init, "constraints": constraints, "data": data}


def _total(*terms):
    return tf.add_n([tf.reduce_sum(term) for term in terms])


def pilots(data):
    scales = ("sigma_a", "sigma_b", "sigma_y")

    def log_prob(p, data):
        mean = tf.gather(p["a"], data["group"]) + tf.gather(p["b"], data["scenario"])
        return _total(
            *(tfd.Normal(ZERO, 10).log_prob(p[name]) for name in ("mu_a", "mu_b")),
            *(tfd.HalfNormal(ONE).log_prob(p[name]) for name in scales),
            tfd.Normal(p["mu_a"], p["sigma_a"]).log_prob(p["a"]),
            tfd.Normal(p["mu_b"], p["sigma_b"]).log_prob(p["b"]),
            tfd.Normal(mean, p["sigma_y"]).log_prob(data["y"]),
        )

    return _target(log_prob, data, {"mu_a": (), "mu_b": (), "a": 5, "b": 8}, scales)


def irt_2pl(data):
    scales = ("sigma_theta", "sigma_a", "sigma_b")

    def log_prob(p, data):
        logits = tf.exp(p["log_a"])[:, None] * (p["theta"] - p["b"][:, None])
        return _total(
            *(tfd.HalfCauchy(ZERO, 2).log_prob(p[name]) for name in scales),
            tfd.Normal(ZERO, 5).log_prob(p["mu_b"]),
            tfd.Normal(ZERO, p["sigma_theta"]).log_prob(p["theta"]),
            tfd.Normal(ZERO, p["sigma_a"]).log_prob(p["log_a"]),
            tfd.Normal(p["mu_b"], p["sigma_b"]).log_prob(p["b"]),
            tfd.Bernoulli(logits=logits).log_prob(data["y"]),
        )

    items, people = data["y"].shape
    return _target(
        log_prob, data, {"mu_b": (), "theta": people, "log_a": items, "b": items}, scales
    )


def radon_all(data):
    scales = ("sigma_a", "sigma_b", "sigma_y")

    def log_prob(p, data):
        a = p["mu_a"] + p["sigma_a"] * p["a_raw"]
        b = p["mu_b"] + p["sigma_b"] * p["b_raw"]
        mean = tf.gather(a, data["county"]) + data["floor"] * tf.gather(b, data["county"])
        return _total(
            *(tfd.Normal(ZERO, 10).log_prob(p[name]) for name in ("mu_a", "mu_b")),
            *(tfd.HalfNormal(ONE).log_prob(p[name]) for name in scales),
            *(tfd.Normal(ZERO, 1).log_prob(p[name]) for name in ("a_raw", "b_raw")),
            tfd.Normal(mean, p["sigma_y"]).log_prob(data["y"]),
        )

    counties = data["county"].max() + 1
    shapes = {"mu_a": (), "mu_b": (), "a_raw": counties, "b_raw": counties}
    return _target(log_prob, data, shapes, scales)


def election88(data):
    def log_prob(p, data):
        logits = tf.linalg.matvec(data["x"], p["beta"])
        for group in ELECTION_GROUPS:
            logits += tf.gather(p[f"sigma_{group}"] * p[f"z_{group}"], data[group])
        return _total(
            tfd.Normal(ZERO, 100).log_prob(p["beta"]),
            *(tfd.HalfNormal(ONE).log_prob(p[f"sigma_{group}"]) for group in ELECTION_GROUPS),
            *(tfd.Normal(ZERO, 1).log_prob(p[f"z_{group}"]) for group in ELECTION_GROUPS),
            tfd.Bernoulli(logits=logits).log_prob(data["y"]),
        )

    shapes = {"beta": 5} | {f"z_{group}": data[group].max() + 1 for group in ELECTION_GROUPS}
    return _target(log_prob, data, shapes, [f"sigma_{group}" for group in ELECTION_GROUPS])


def traffic_accident_nyc(data):
    areas = len(data["y"])

    def log_prob(p, data):
        differences = tf.gather(p["phi"], data["node1"]) - tf.gather(p["phi"], data["node2"])
        mixed = tf.sqrt(1 - p["rho"]) * p["theta"] + tf.sqrt(p["rho"] / data["scaling"]) * p["phi"]
        log_rate = tf.math.log(data["exposure"]) + p["beta0"] + p["sigma"] * mixed
        return _total(
            *(tfd.Normal(ZERO, 1).log_prob(p[name]) for name in ("beta0", "theta")),
            tfd.HalfNormal(ONE).log_prob(p["sigma"]),
            tfd.Beta(ONE / 2, 0.5).log_prob(p["rho"]),
            -0.5 * tf.square(differences),
            tfd.Normal(ZERO, 0.001 * areas).log_prob(tf.reduce_sum(p["phi"])),
            tfd.Poisson(log_rate=log_rate).log_prob(data["y"]),
        )

    shapes = {"beta0": (), "theta": areas, "phi": areas}
    return _target(log_prob, data, shapes, ["sigma"], rho=tfb.Sigmoid())


def _centred_radon(data, varying):
    """Of the intercept "a" and the slope "b", those in `varying` differ by county."""
    scales = [f"sigma_{name}" for name in (*varying, "y")]

    def log_prob(p, data):
        a, b = (tf.gather(p[k], data["county"]) if k in varying else p[f"mu_{k}"] for k in "ab")
        return _total(
            *(tfd.Normal(ZERO, 10).log_prob(p[name]) for name in ("mu_a", "mu_b")),
            *(tfd.HalfNormal(ONE).log_prob(p[name]) for name in scales),
            *(tfd.Normal(p[f"mu_{k}"], p[f"sigma_{k}"]).log_prob(p[k]) for k in varying),
            tfd.Normal(a + data["floor"] * b, p["sigma_y"]).log_prob(data["y"]),
        )

    shapes = {"mu_a": (), "mu_b": ()} | dict.fromkeys(varying, data["county"].max() + 1)
    return _target(log_prob, data, shapes, scales)


ARGUMENTS = {
    **{k.__name__: k for k in (pilots, irt_2pl, radon_all, election88, traffic_accident_nyc)},
    "centred_intercepts": partial(_centred_radon, varying="a"),
    "centred_slopes": partial(_centred_radon, varying="ab"),
}
