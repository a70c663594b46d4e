"""Models that R states in other ways, which are compared by their estimates alone."""

import json
import subprocess
import tempfile
from typing import NamedTuple

import numpy as np

from benchmarks.family_cases import SMALL
from benchmarks.jobs.families import fit_small

# In R's standard errors. A posterior mean is not a maximum, and these posteriors are skewed.
TOLERANCE = 1.0

_COUNTS = "art ~ fem + mar + kid5 + phd + ment"
_TWO_PARTS = ["intercept", "coefficients"]
_TWO_PARTS += [f"zero_probability_{name}" for name in _TWO_PARTS]
_CURVE = "conc ~ SSfol(Dose, Time, e, a, c), d, e + a + c ~ 1, pdDiag(a + c ~ 1), ~Subject"


class Peer(NamedTuple):
    """R's `code` gives a row of an estimate and its standard error for each of our `names`."""

    fitter: str
    case: str
    names: list[str]
    code: str
    options: dict = {}


PEERS = [
    # pscl's hurdle predicts the chance of a count that is not zero.
    Peer(
        "hurdle",
        "bioChemists, hurdle Poisson",
        _TWO_PARTS,
        f"m <- pscl::hurdle({_COUNTS}, d); "
        "cbind(coef(m) * rep(c(1, -1), each = 6), sqrt(diag(vcov(m))))",
    ),
    Peer(
        "zeroinfl",
        "bioChemists, zero-inflated",
        _TWO_PARTS,
        f"m <- pscl::zeroinfl({_COUNTS}, d); cbind(coef(m), sqrt(diag(vcov(m))))",
        {"family": "zero_inflated_poisson"},
    ),
    # A negative binomial nearly explains these zeros alone, so the likelihood levels off as their
    # own share falls to nothing. Their coefficients then rest on the prior, and are left out.
    Peer(
        "zeroinfl",
        "bioChemists, zero-inflated",
        _TWO_PARTS[:2],
        f"summary(pscl::zeroinfl({_COUNTS}, d, dist = 'negbin'))$coefficients$count[1:6, ]",
    ),
    Peer(
        "rq",
        "engel, quantile",
        ["intercept", "coefficients"],
        "coef(summary(quantreg::rq(foodexp ~ income, 0.9, d), se = 'nid'))",
    ),
    Peer(
        "rma",
        "BCG, known sds",
        ["intercept"],
        "m <- metafor::rma(y, sei = se, data = d); cbind(coef(m), m$se)",
    ),
    Peer(
        "nlme",
        "Theoph, a curve",
        ["e_intercept", "a_intercept", "c_intercept"],
        f"library(nlme); summary(nlme({_CURVE}, start = c(-2.5, 0.5, -3)))$tTable",
    ),
]


def compare(peer):
    """The largest difference from R's estimates, in its standard errors, and our verdict."""
    case = SMALL[peer.case]()
    case.options.update(peer.options)
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        case.table.to_csv(file.name, index=False)
        code = f"d <- read.csv('{file.name}'); found <- {{{peer.code}}}; "
        code += "cat(jsonlite::toJSON(unname(found), digits = NA))"
        theirs = np.array(json.loads(subprocess.check_output(["Rscript", "-e", code])))
    fit = fit_small(case, target_ess=1000)[1]
    ours = np.hstack([fit.mean()[name] for name in peer.names])
    return np.abs((ours - theirs[:, 0]) / theirs[:, 1]).max(), fit.diagnostics
