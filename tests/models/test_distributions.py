"""Distributions of every form, as targets and as priors."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests.models.flat import integral, log_density
from tfbayes.models.target import as_problem

tfb, tfd = tfp.bijectors, tfp.distributions
Root = tfd.JointDistributionCoroutine.Root
ZERO, ONE, THREE = np.float64([0, 1, 3])
Y = np.array([0.3, -1.2, 0.8, 2.0, 0.1])


def scale():
    return tfd.Gamma(THREE, THREE, name="scale")


def coroutine(root=lambda part: part):
    def model():
        s = yield root(scale())
        yield tfd.Normal(ZERO, s, name="loc")

    return model


def named():
    return {"scale": scale(), "loc": lambda scale: tfd.Normal(ZERO, scale)}


def sequence():
    return [scale(), lambda scale: tfd.Normal(ZERO, scale, name="loc")]


HIERARCHIES = {
    "dict": named,
    "named": lambda: tfd.JointDistributionNamed(named()),
    "named, auto-batched": lambda: tfd.JointDistributionNamedAutoBatched(named()),
    "sequential": lambda: tfd.JointDistributionSequential(sequence()),
    "sequential, auto-batched": lambda: tfd.JointDistributionSequentialAutoBatched(sequence()),
    "coroutine": lambda: tfd.JointDistributionCoroutine(coroutine(Root)),
    "coroutine, auto-batched": lambda: tfd.JointDistributionCoroutineAutoBatched(coroutine()),
}


def hierarchy_density(target, points):
    free = as_problem(target).layout.free.from_columns(points)
    s = np.logaddexp(0, free["scale"])
    log_prob = scipy.stats.gamma(3, scale=1 / 3).logpdf(s) + scipy.stats.norm(0, s).logpdf(
        free["loc"]
    )
    return log_prob + scipy.special.log_expit(free["scale"]), free["loc"], s


POINTS = np.random.default_rng(0).normal(size=(7, 2))


@pytest.mark.parametrize("form", HIERARCHIES)
def test_a_joint_of_any_form_is_a_target(form):
    target = as_problem(HIERARCHIES[form]())
    assert target.dtype == tf.float64
    np.testing.assert_allclose(log_density(target, POINTS), hierarchy_density(target, POINTS)[0])


@pytest.mark.parametrize("form", HIERARCHIES)
def test_a_joint_of_any_form_is_a_prior(form):
    model = tb.Model(HIERARCHIES[form](), lambda p, x: tfd.Normal(p["loc"], p["scale"]), None, Y)
    prior, loc, s = hierarchy_density(model, POINTS)
    exact = prior + scipy.stats.norm(loc, s).logpdf(Y[:, None]).sum(0)
    np.testing.assert_allclose(log_density(model, POINTS), exact)
    draws = as_problem(model).sample_prior(3, tf.constant([1, 2]))
    assert [len(set(value.numpy())) for value in draws.values()] == [3, 3]


def observed(wrap):
    return {**named(), "y": lambda loc, scale: wrap(tfd.Normal(loc, scale))}


def pinned_coroutine():
    def model():
        s = yield scale()
        loc = yield tfd.Normal(ZERO, s, name="loc")
        yield tfd.Normal(loc * np.ones(5), s, name="y")

    return tfd.JointDistributionCoroutineAutoBatched(model)


def five(part):
    return tfd.Sample(part, 5)


PINNED = {
    "named": lambda: tfd.JointDistributionNamed(observed(five)),
    "coroutine": pinned_coroutine,
    "sequential": lambda: tfd.JointDistributionSequentialAutoBatched(
        [*sequence(), lambda loc, scale: tfd.Sample(tfd.Normal(loc, scale), 5, name="y")]
    ),
}


@pytest.mark.parametrize("form", PINNED)
def test_a_pinned_joint_is_its_posterior(form):
    target = as_problem(PINNED[form]().experimental_pin(y=Y))
    assert set(as_problem(target).layout.schema.shapes) == {"scale", "loc"}
    prior, loc, s = hierarchy_density(target, POINTS)
    exact = prior + scipy.stats.norm(loc, s).logpdf(Y[:, None]).sum(0)
    np.testing.assert_allclose(log_density(target, POINTS), exact)


@pytest.mark.parametrize(
    "joint", [tfd.JointDistributionNamed, tfd.JointDistributionNamedAutoBatched]
)
def test_pinned_data_that_became_a_batch_are_refused(joint):
    with pytest.raises(tb.ModelError, match="tfd.Sample"):
        as_problem(joint(observed(lambda part: part)).experimental_pin(y=Y))


def test_a_joint_with_a_batched_part_is_refused():
    joint = tfd.JointDistributionNamed({"a": tfd.Normal([0.0, 0], 1), "b": tfd.Normal(0.0, 1)})
    with pytest.raises(tb.ModelError, match="tfd.Independent"):
        as_problem(joint)


def test_a_pinned_count_leaves_a_continuous_problem_with_the_exact_evidence():
    joint = tfd.JointDistributionNamed(
        {"p": tfd.Beta(ONE, ONE), "k": lambda p: tfd.Binomial(np.float64(10), probs=p)}
    )
    assert integral(as_problem(joint.experimental_pin(k=THREE))) == pytest.approx(1 / 11, rel=1e-6)


def dependent_coroutine():
    a = yield tfd.Uniform(ONE, THREE, name="a")
    yield tfd.Uniform(ZERO, a, name="b")


DEPENDENT = {
    "dict": lambda: {"a": tfd.Uniform(ONE, THREE), "b": lambda a: tfd.Uniform(ZERO, a)},
    "named": lambda: tfd.JointDistributionNamed(
        {"b": lambda a: tfd.Uniform(ZERO, a), "a": tfd.Uniform(ONE, THREE)}
    ),
    "coroutine": lambda: tfd.JointDistributionCoroutineAutoBatched(dependent_coroutine),
}


@pytest.mark.parametrize("form", DEPENDENT)
def test_a_support_that_depends_on_another_parameter_is_followed(form):
    target = as_problem(DEPENDENT[form]())
    layout, flat = as_problem(target).layout, tf.constant(3 * POINTS.reshape(7, 1, 2))
    values = layout.constrain(flat)
    assert np.all((values["b"] > 0) & (values["b"] < values["a"]))
    np.testing.assert_allclose(layout.unconstrain(values), flat, atol=1e-8)
    mapped = layout.bijector().forward(flat[:, 0])
    np.testing.assert_allclose(mapped["b"], values["b"][:, 0])
    assert integral(target, 16, 65) == pytest.approx(1, abs=1e-5)


def test_a_dependent_support_serves_as_a_prior():
    y = np.array([0.4])
    model = tb.Model(DEPENDENT["dict"](), lambda p, x: tfd.Normal(p["b"], ONE), None, y)
    a = np.linspace(1, 3, 2001)
    given_a = (scipy.special.ndtr(a - 0.4) - scipy.special.ndtr(-0.4)) / a
    assert integral(model, 16, 65) == pytest.approx(np.trapezoid(given_a, a) / 2, rel=1e-5)


ALPHA, COUNTS = np.array([2.0, 1.5, 3.0]), np.array([[4.0, 1.0, 5.0]])


@pytest.mark.parametrize(
    "prior",
    [
        lambda: {"p": tfd.Dirichlet(ALPHA)},
        lambda: tfd.JointDistributionNamed({"p": tfd.Dirichlet(ALPHA)}),
        lambda: {"p": tfd.Sample(tfd.Dirichlet(ALPHA), 1)},
    ],
)
def test_the_dirichlet_multinomial_evidence_is_exact(prior):
    model = tb.Model(
        prior(), lambda p, x: tfd.Multinomial(np.float64(10), probs=p["p"]), None, COUNTS
    )
    exact = scipy.stats.dirichlet_multinomial(ALPHA, 10).pmf(COUNTS[0].astype(int))
    assert integral(model, 8, 81) == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize(
    "distribution",
    [
        lambda: tfd.Exponential(ONE),
        lambda: tfd.Beta(THREE, THREE),
        lambda: tfd.LogNormal(ZERO, ONE),
        lambda: tfd.TruncatedNormal(ZERO, ONE, -ONE, THREE),
        lambda: tfd.Uniform(np.zeros(2), np.array([1.0, 5.0])),
        lambda: tfd.Independent(tfd.HalfNormal(np.ones(2)), 1),
        lambda: tfd.Dirichlet(ALPHA),
        lambda: tfd.CholeskyLKJ(2, THREE),
        lambda: tfd.LKJ(2, THREE),
        lambda: tfd.LKJ(2, THREE, input_output_cholesky=True),
        lambda: tfd.MixtureSameFamily(
            tfd.Categorical(probs=np.array([0.3, 0.7])), tfd.Normal(np.array([-2.0, 2.0]), ONE)
        ),
        lambda: tfd.MixtureSameFamily(
            tfd.Categorical(probs=np.array([0.3, 0.7])), tfd.Gamma(np.array([2.0, 3.0]), THREE)
        ),
        lambda: {"a": tfd.Normal(ZERO, ONE), "b": tfd.Exponential(THREE)},
    ],
)
def test_a_distribution_still_integrates_to_one_when_unconstrained(distribution):
    assert integral(as_problem(distribution()), 18, 181) == pytest.approx(1, abs=1e-4)


def test_the_start_is_near_the_mass():
    target = as_problem({"far": tfd.Normal(1e4, 1.0), "near": tfd.Cauchy(0.0, 5.0)})
    assert abs(as_problem(target).start[0] - 1e4) < 2 and as_problem(target).start[1] == 0


def test_equal_distributions_share_a_target_and_others_do_not():
    assert as_problem(tfd.Normal(0.0, 2.0)) is as_problem(tfd.Normal(0.0, 2.0))
    assert as_problem(tfd.Normal(0.0, 2.0)) is not as_problem(tfd.Normal(0.0, 3.0))


@pytest.mark.parametrize(
    "target, message",
    [
        (lambda: {"k": tfd.Poisson(1.0)}, "'k'.*discrete"),
        (lambda: {"k": tfd.Bernoulli(0.0), "a": tfd.Normal(0.0, 1.0)}, "'k'.*discrete"),
        (lambda: {"a": tfd.Normal(0.0, 1.0), "k": lambda a: tfd.Poisson(log_rate=a)}, "discrete"),
        (lambda: {"a": tfd.Normal(0.0, 1.0), "b": tfd.Normal(ZERO, ONE)}, "'b' is float64"),
        (lambda: {"a": 1.0}, "'a' must be a TFP distribution"),
        (lambda: {"a": tfd.Normal}, "'a' must be a TFP distribution"),
        (lambda: {"a": lambda missing: tfd.Normal(missing, 1.0)}, "missing"),
        (lambda: {"a": tfd.JointDistributionNamed({"b": tfd.Normal(0.0, 1.0)})}, "'a'"),
        (lambda: {}, "no parameters"),
        (lambda: [1, 2], "must be a Target"),
    ],
)
def test_what_cannot_be_a_target_is_refused(target, message):
    with pytest.raises(tb.ModelError, match=message):
        as_problem(target())
