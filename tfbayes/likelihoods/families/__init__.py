"""The table of families. Keras layers use it, so this folder imports nothing above `ops`."""

from tfbayes.likelihoods.families import (
    bounded,
    classes,
    counts,
    cox,
    custom,
    normal,
    quantile,
    zeros,
)
from tfbayes.likelihoods.families.family import Family

# Results and `.keras` files store these names.
FAMILIES = {
    "gaussian": normal.GAUSSIAN,
    "student": normal.STUDENT,
    "lognormal": normal.LOGNORMAL,
    "heteroscedastic": normal.HETEROSCEDASTIC,
    "multivariate_gaussian": normal.MULTIVARIATE_GAUSSIAN,
    "gamma": bounded.GAMMA,
    "weibull": bounded.WEIBULL,
    "cox": cox.COX,
    "beta": bounded.BETA,
    "zero_one_inflated_beta": zeros.ZERO_ONE_INFLATED_BETA,
    "hurdle_gamma": zeros.HURDLE_GAMMA,
    "hurdle_lognormal": zeros.HURDLE_LOGNORMAL,
    "bernoulli": classes.BERNOULLI,
    "binomial": counts.BINOMIAL,
    "beta_binomial": counts.BETA_BINOMIAL,
    "poisson": counts.POISSON,
    "negative_binomial": counts.NEGATIVE_BINOMIAL,
    "zero_inflated_poisson": zeros.ZERO_INFLATED_POISSON,
    "zero_inflated_negative_binomial": zeros.ZERO_INFLATED_NEGATIVE_BINOMIAL,
    "hurdle_poisson": zeros.HURDLE_POISSON,
    "hurdle_negative_binomial": zeros.HURDLE_NEGATIVE_BINOMIAL,
    "ordinal": classes.ORDINAL,
    "categorical": classes.CATEGORICAL,
    "quantile": quantile.QUANTILE,
}
# These are log-concave in the predictor, so a regression's coefficients have one mode.
LOG_CONCAVE = frozenset(
    {"gaussian", "lognormal", "gamma", "weibull", "poisson", "negative_binomial"}
    | {"bernoulli", "binomial", "ordinal", "categorical", "hurdle_poisson", "hurdle_gamma"}
    | {"hurdle_lognormal", "quantile", "cox"}
)


def look_up(given: str | custom.Family) -> Family:
    return FAMILIES[given] if isinstance(given, str) else custom.table_row(given)
