"""rstanarm on a formula, with a short warm-up. The time is scaled to the ESS that is wanted."""

import subprocess
import tempfile

from benchmarks.formula_cases import CASES

SCRIPT = """
suppressMessages(library(rstanarm))
table <- read.csv("{path}")
seconds <- system.time(fit <- suppressWarnings({fitter}(
  {formula}, data = table, {family} iter = 550, warmup = 300, cores = 2, refresh = 0, seed = 1
)))[["elapsed"]]
ess <- min(apply(as.array(fit), 3, rstan::ess_bulk), na.rm = TRUE)
cat(seconds * (300 + 250 * {target_ess} / ess) / 550)
"""
FAMILIES = {"bernoulli": "binomial", "negative_binomial": "neg_binomial_2"}


def formula(name, target_ess):
    case = CASES[name]
    text, family = (
        case.formula.replace("C(", "factor(").replace("np.", ""),
        case.options.get("family"),
    )
    if trials := case.options.get("trials"):
        response, _, terms = text.partition(" ~ ")
        text = f"cbind({response}, {trials} - {response}) ~ {terms}"
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        case.data().to_csv(file.name)
        script = SCRIPT.format(
            path=file.name,
            fitter="stan_glmer" if case.groups else "stan_glm",
            formula=text,
            family=f"family = {FAMILIES.get(family, family)}," if family else "",
            target_ess=target_ess,
        )
        done = subprocess.run(["Rscript", "-e", script], capture_output=True, text=True, check=True)
    yield {"seconds": float(done.stdout.split()[-1])}
