"""The reference posteriors in NumPyro."""

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from jax.nn import logsumexp
from numpyro import factor, sample
from numpyro.distributions import constraints


def _flat(name, support, *shape):
    return sample(name, dist.ImproperUniform(support, (), shape))


def _normals(name, scale, size):
    return sample(name, dist.Normal(0, scale).expand([size]))


def eight_schools(y, sigma):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    sample("y", dist.Normal(mu + tau * _normals("z", 1, 8), sigma), obs=y)


def kidiq(x, y):
    beta, sigma = _flat("beta", constraints.real, 2), sample("sigma", dist.HalfCauchy(2.5))
    sample("y", dist.Normal(beta[0] + beta[1] * x, sigma), obs=y)


def sblrc(x, y):
    beta, sigma = _normals("beta", 10, 5), sample("sigma", dist.HalfNormal(10))
    sample("y", dist.Normal(x @ beta, sigma), obs=y)


def arK(x, y):
    mean = sample("alpha", dist.Normal(0, 10)) + x @ _normals("beta", 10, 5)
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def diamonds(x, y):
    mean = sample("Intercept", dist.StudentT(3, 8, 10)) + x @ _normals("b", 1, 24)
    sigma = _flat("sigma", constraints.positive)
    factor("sigma_prior", dist.StudentT(3, 0, 10).log_prob(sigma))
    sample("y", dist.Normal(mean, sigma), obs=y)


def low_dim_gauss_mix(y):
    mu = _flat("mu", constraints.ordered_vector, 2)
    factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma = sample("sigma", dist.HalfNormal(2).expand([2]))
    theta = sample("theta", dist.Beta(5, 5))
    first, second = (dist.Normal(mu[i], sigma[i]).log_prob(y) for i in range(2))
    factor("y", jnp.logaddexp(jnp.log(theta) + first, jnp.log1p(-theta) + second).sum())


def gp_pois_regr(x, y):
    rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
    kernel = alpha**2 * jnp.exp(-0.5 * (x[:, None] - x) ** 2 / rho**2) + 1e-10 * jnp.eye(11)
    log_rate = jnp.linalg.cholesky(kernel) @ _normals("z", 1, 11)
    sample("y", dist.Poisson(jnp.exp(log_rate)), obs=y.astype(int))


def garch(y, sigma1):
    mu, alpha0 = _flat("mu", constraints.real), _flat("alpha0", constraints.positive)
    alpha1, share = sample("alpha1", dist.Uniform()), sample("share", dist.Uniform())
    beta1 = (1 - alpha1) * share
    shocks = alpha0 + alpha1 * (y - mu) ** 2
    _, variances = lax.scan(lambda now, shock: (shock + beta1 * now, now), sigma1**2, shocks)
    factor("jacobian", jnp.log1p(-alpha1))
    sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=y)


def hmm_example(y):
    rows = [_flat(name, constraints.simplex, 2) for name in ("theta1", "theta2")]
    mu = _flat("mu", constraints.positive_ordered_vector, 2)
    factor("mu_prior", dist.Normal(jnp.array([3.0, 10.0]), 1).log_prob(mu).sum())
    log_transition = jnp.log(jnp.stack(rows))
    emissions = dist.Normal(mu, 1).log_prob(y[:, None])

    def forward(last, emission):
        return logsumexp(last[:, None] + log_transition, axis=0) + emission, None

    factor("y", logsumexp(lax.scan(forward, emissions[0], emissions[1:])[0]))
