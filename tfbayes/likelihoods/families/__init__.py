"""The table of families. Keras layers use it, so this folder imports nothing above `ops`."""

from tfbayes.likelihoods.families import bounded, classes, counts, normal

# Results and `.keras` files store these names.
FAMILIES = {
    "gaussian": normal.GAUSSIAN,
    "student": normal.STUDENT,
    "lognormal": normal.LOGNORMAL,
    "heteroscedastic": normal.HETEROSCEDASTIC,
    "multivariate_gaussian": normal.MULTIVARIATE_GAUSSIAN,
    "gamma": bounded.GAMMA,
    "weibull": bounded.WEIBULL,
    "beta": bounded.BETA,
    "bernoulli": classes.BERNOULLI,
    "binomial": counts.BINOMIAL,
    "poisson": counts.POISSON,
    "negative_binomial": counts.NEGATIVE_BINOMIAL,
    "zero_inflated_poisson": counts.ZERO_INFLATED_POISSON,
    "ordinal": classes.ORDINAL,
    "categorical": classes.CATEGORICAL,
}
# These are log-concave in the predictor, so a regression's coefficients have one mode.
LOG_CONCAVE = frozenset(
    {"gaussian", "lognormal", "gamma", "weibull", "poisson", "negative_binomial"}
    | {"bernoulli", "binomial", "ordinal", "categorical"}
)
