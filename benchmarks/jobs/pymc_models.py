"""The reference posteriors in PyMC, each to be called inside a `pm.Model`."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions import transforms


def eight_schools(y, sigma):
    theta = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=8)
    pm.Normal("y", theta, sigma, observed=y)


def kidiq(x, y):
    beta = pm.Flat("beta", shape=2)
    pm.Normal("y", beta[0] + beta[1] * x, pm.HalfCauchy("sigma", 2.5), observed=y)


def sblrc(x, y):
    mean = pt.dot(x, pm.Normal("beta", 0, 10, shape=5))
    pm.Normal("y", mean, pm.HalfNormal("sigma", 10), observed=y)


def arK(x, y):
    mean = pm.Normal("alpha", 0, 10) + pt.dot(x, pm.Normal("beta", 0, 10, shape=5))
    pm.Normal("y", mean, pm.HalfCauchy("sigma", 2.5), observed=y)


def diamonds(x, y):
    mean = pm.StudentT("Intercept", nu=3, mu=8, sigma=10) + pt.dot(x, pm.Normal("b", shape=24))
    pm.Normal("y", mean, pm.HalfStudentT("sigma", nu=3, sigma=10), observed=y)


def low_dim_gauss_mix(y):
    mu = pm.Normal("mu", 0, 2, shape=2, transform=transforms.ordered, initval=[0.0, 1.0])
    sigma = pm.HalfNormal("sigma", 2, shape=2)
    theta = pm.Beta("theta", 5, 5)
    first, second = (pm.logp(pm.Normal.dist(mu[i], sigma[i]), y) for i in range(2))
    pm.Potential("y", pt.logaddexp(pt.log(theta) + first, pt.log1p(-theta) + second).sum())


def gp_pois_regr(x, y):
    rho, alpha = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2)
    kernel = alpha**2 * pt.exp(-0.5 * (x[:, None] - x) ** 2 / rho**2) + 1e-10 * np.eye(11)
    factor = pt.linalg.cholesky(kernel, on_error="nan")
    pm.Poisson("y", pt.exp(factor @ pm.Normal("z", shape=11)), observed=y)


def garch(y, sigma1):
    mu, alpha0 = pm.Flat("mu"), pm.HalfFlat("alpha0")
    alpha1, share = pm.Uniform("alpha1"), pm.Uniform("share")
    later, _ = pytensor.scan(
        lambda shock, last, beta1: shock + beta1 * last,
        sequences=alpha0 + alpha1 * (y[:-1] - mu) ** 2,
        outputs_info=pt.constant(sigma1**2, dtype="float64"),
        non_sequences=(1 - alpha1) * share,
    )
    pm.Potential("jacobian", pt.log1p(-alpha1))
    pm.Normal("y", mu, pt.concatenate([sigma1[None], pt.sqrt(later)]), observed=y)


def _logsumexp(terms):
    """Over the first axis. The gradient of `pt.logsumexp` underflows to NaN on this model."""
    peak = pytensor.gradient.disconnected_grad(terms.max(axis=0))
    return peak + pt.log(pt.exp(terms - peak).sum(axis=0))


def hmm_example(y):
    rows = [pm.Dirichlet(name, np.ones(2)) for name in ("theta1", "theta2")]
    positive_ordered = transforms.Ordered(positive=True)
    mu = pm.Normal("mu", [3, 10], 1, transform=positive_ordered, initval=[1.0, 2.0])
    emissions = pm.logp(pm.Normal.dist(mu, 1), y[:, None])
    filtered, _ = pytensor.scan(
        lambda emission, last, moves: _logsumexp(last[:, None] + moves) + emission,
        sequences=emissions[1:],
        outputs_info=emissions[0],
        non_sequences=pt.log(pt.stack(rows)),
    )
    pm.Potential("y", _logsumexp(filtered[-1]))


def pilots(group, scenario, y):
    a = pm.Normal("a", pm.Normal("mu_a", 0, 10), pm.HalfNormal("sigma_a", 1), shape=5)
    b = pm.Normal("b", pm.Normal("mu_b", 0, 10), pm.HalfNormal("sigma_b", 1), shape=8)
    pm.Normal("y", a[group] + b[scenario], pm.HalfNormal("sigma_y", 1), observed=y)


def irt_2pl(y):
    items, people = y.shape
    theta = pm.Normal("theta", 0, pm.HalfCauchy("sigma_theta", 2), shape=people)
    log_a = pm.Normal("log_a", 0, pm.HalfCauchy("sigma_a", 2), shape=items)
    b = pm.Normal("b", pm.Normal("mu_b", 0, 5), pm.HalfCauchy("sigma_b", 2), shape=items)
    pm.Bernoulli("y", logit_p=pt.exp(log_a)[:, None] * (theta - b[:, None]), observed=y)


def radon_all(county, floor, y):
    a, b = (
        pm.Normal(f"mu_{k}", 0, 10)
        + pm.HalfNormal(f"sigma_{k}", 1) * pm.Normal(f"{k}_raw", shape=int(county.max()) + 1)
        for k in "ab"
    )
    pm.Normal("y", a[county] + floor * b[county], pm.HalfNormal("sigma_y", 1), observed=y)


def _centred_radon(county, floor, y, varying):
    def effect(name):
        mean = pm.Normal(f"mu_{name}", 0, 10)
        if name not in varying:
            return mean
        scale = pm.HalfNormal(f"sigma_{name}", 1)
        return pm.Normal(name, mean, scale, shape=int(county.max()) + 1)[county]

    pm.Normal("y", effect("a") + floor * effect("b"), pm.HalfNormal("sigma_y", 1), observed=y)


centred_intercepts = partial(_centred_radon, varying="a")
centred_slopes = partial(_centred_radon, varying="ab")


def election88(x, y, **groups):
    logits = pt.dot(x, pm.Normal("beta", 0, 100, shape=5))
    for name, index in groups.items():
        effects = pm.HalfNormal(f"sigma_{name}", 1) * pm.Normal(
            f"z_{name}", shape=int(index.max()) + 1
        )
        logits += effects[index]
    pm.Bernoulli("y", logit_p=logits, observed=y)


def traffic_accident_nyc(node1, node2, exposure, scaling, y):
    theta, phi = pm.Normal("theta", shape=len(y)), pm.Flat("phi", shape=len(y))
    sigma, rho = pm.HalfNormal("sigma", 1), pm.Beta("rho", 0.5, 0.5)
    pm.Potential("smooth", -0.5 * pt.sum((phi[node1] - phi[node2]) ** 2))
    pm.Potential("centred", pm.logp(pm.Normal.dist(0, 0.001 * len(y)), phi.sum()))
    mixed = pt.sqrt(1 - rho) * theta + pt.sqrt(rho / scaling) * phi
    pm.Poisson("y", pt.exp(np.log(exposure) + pm.Normal("beta0") + sigma * mixed), observed=y)
