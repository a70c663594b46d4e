"""A `Target` takes any nest of parameters, and a joint bijector."""

import collections
import pickle

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from inference_gym import using_tensorflow as gym

import tfbayes as tb
from tfbayes.models.target import as_problem

tfb, tfd = tfp.bijectors, tfp.distributions

Pair = collections.namedtuple("Pair", "scale loc")
ONE, ZEROS = np.array(1.0), np.zeros(2)
# Each takes the positive part, and then the vector.
FORMS = {
    "list": lambda a, b: [a, b],
    "named tuple": Pair,
    "nested": lambda a, b: {"a": (a,), "b": {"c": [b]}},
}


def log_prob(params):
    scale, loc = tf.nest.flatten(params)
    return -0.5 * (tf.math.log(scale) - 1) ** 2 - tf.math.log(scale) - tf.reduce_sum((loc - 3) ** 2)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_results_come_in_the_structure_of_init(form, tmp_path):
    target = tb.Target(log_prob, form(ONE, ZEROS), constraints=form(tfb.Exp(), None))
    fit = tb.fit_laplace(target, jit_compile=False, seed=0)
    fit.save(tmp_path / "fit")
    results = fit, tb.load(tmp_path / "fit"), tb.load(tmp_path / "fit", target)
    for each in (*results, pickle.loads(pickle.dumps(results[1]))):
        draws = each.sample(5, seed=0)
        for found in (each.mean(), each.info["mode"], draws.draws, draws.quantile(0.5)):
            tf.nest.assert_same_structure(found, form(ONE, ZEROS))
        np.testing.assert_allclose(np.hstack(tf.nest.flatten(each.mean())), [np.e**1.5, 3, 3], 1e-3)
    tf.nest.assert_same_structure(fit.distribution.sample(seed=(0, 0)), form(ONE, ZEROS))
    logs = fit.derive(lambda params: tf.math.log(tf.nest.flatten(params)[0]))
    assert logs.mean() == pytest.approx(1, abs=1e-3)


def test_parts_are_named_by_their_paths_and_plain_numbers_are_one_array():
    def names(init, constraints=None):
        return list(
            as_problem(tb.Target(lambda _: 0.0, init, constraints=constraints)).layout.schema.shapes
        )

    assert names(FORMS["nested"](ONE, ZEROS)) == ["a.0", "b.c.0"]
    assert names([1.0, 2.0]) == names([[1.0], [2.0]]) == ["x"]
    assert names([1.0, [2.0, 3.0]]) == names([1.0, 2.0], [tfb.Exp(), None]) == ["var0", "var1"]
    assert names(Pair(1.0, 2.0), {"scale": tfb.Exp()}) == ["scale", "loc"]
    for constraints in ([tfb.Exp()], tfb.Exp(), {"sd": tfb.Exp()}):
        with pytest.raises(tb.ModelError, match="constraints"):
            names(Pair(1.0, 2.0), constraints)


def wedge():
    return tfd.JointDistributionSequential([tfd.Uniform(ONE, 3), lambda a: tfd.Uniform(0 * a, a)])


@pytest.mark.parametrize("is_split", [False, True])
def test_a_joint_bijector_has_its_jacobian(is_split):
    bijector = wedge().experimental_default_event_space_bijector()
    if is_split:
        bijector = tfb.Chain([bijector, tfb.JointMap([tfb.Reshape([], [1])] * 2), tfb.Split(2)])
    target = tb.Target(wedge().log_prob, [2 * ONE, ONE], constraints=bijector)
    fit = tb.fit_laplace(target, jit_compile=False, seed=0)
    np.testing.assert_allclose(fit.info["mode"], [2, 1], 1e-3)
    a, b = fit.distribution.sample(50, seed=(0, 0))
    assert np.all(b < a) and np.any(b > 1)
    points = np.random.default_rng(0).normal(size=(5, 2))
    logistic = tfd.Logistic(0 * ONE, 1).log_prob(points).numpy().sum(1)
    found = as_problem(target).density().values(tf.constant(points), ())
    np.testing.assert_allclose(found, logistic)
    with pytest.raises(tb.ModelError, match="outside the boundary"):
        tb.Target(wedge().log_prob, [2 * ONE, 2.5 * ONE], constraints=bijector)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["EightSchools", "BrownianMotionMissingMiddleObservations"])
def test_the_models_of_inference_gym_need_no_glue(name):
    model = getattr(gym.targets, name)()
    init = tf.nest.map_structure(tf.ones, model.event_shape, model.dtype)
    bijector = model.default_event_space_bijector
    posterior = tb.sample(
        tb.Target(model.unnormalized_log_prob, init, constraints=bijector), seed=0
    )
    truth = model.sample_transformations["identity"]
    known = truth.ground_truth_mean, truth.ground_truth_standard_deviation
    ours, mean, sd = (np.hstack(tf.nest.flatten(each)) for each in (posterior.mean(), *known))
    assert posterior.diagnostics.ok and np.abs((ours - mean) / sd).max() < 0.15
