"""stanli, from a program's text to a given ESS, under each of its settings."""

import math
from functools import partial

import numpy as np
import stanli

from benchmarks import family_cases, posteriordb
from benchmarks.formula_cases import CASES
from benchmarks.harness import timed
from benchmarks.jobs import stan_programs
from benchmarks.series_cases import case

WARM_UP, TRIAL_DRAWS = 300, 250
# A longer run is not made, and its time is scaled up from the trial's.
PATIENCE = 10
MOST_FOR_DENSE = 200


def _settings(code, data, target_ess, form=""):
    """stanli compiles nothing, so a trial run can size the timed one."""
    setup, model = timed(lambda: stanli.Model(stan_code=code, data=data, fast_math=True))
    for metric in ("diag_e", "dense_e")[: 1 + (model.n_unconstrained <= MOST_FOR_DENSE)]:
        sample = partial(model.sample, warmup=WARM_UP, metric=metric, refresh=0)
        seconds, fit = timed(partial(sample, samples=TRIAL_DRAWS))
        draws = math.ceil(TRIAL_DRAWS * target_ess / min(fit.summary().ess_bulk))
        seconds *= (WARM_UP + draws) / (WARM_UP + TRIAL_DRAWS)
        if is_timed := seconds < PATIENCE:
            seconds = timed(partial(sample, samples=draws, seed=2))[0]
        yield {"setting": f"{metric} {form}", "seconds": setup + seconds, "is_timed": is_timed}


def posterior(folder, name, target_ess):
    data = posteriordb.load_data(folder, name)
    yield from _settings(*stan_programs.posterior(name, data), target_ess)


def formula(name, target_ess):
    own = CASES[name]
    for form in ("centred", "non-centred")[: 1 + bool(own.groups)]:
        program = stan_programs.formula(own, own.data(), form == "centred")
        yield from _settings(*program, target_ess, form)


def series(name, target_ess=4000):
    """The quicker of the centred and the non-centred form, with the diagonal metric."""
    forms = (stan_programs.series(case(name), is_centred) for is_centred in (True, False))
    yield {
        "seconds": min(next(_settings(*k, target_ess))["seconds"] for k in forms),
        "ess": target_ess,
    }


def family(name, target_ess):
    yield from _settings(*stan_programs.program(*family_cases.SMALL[name]().stan), target_ess)


def sparse(name, draws):
    """One long run of two chains, whose ESS is the least among the coefficients."""
    parameters, model, data = family_cases.SPARSE[name]().stan
    code = stan_programs.program(parameters, model, data)[0]
    start = code.index("vector[cols(x)] s =")
    shrunk = code[start : code.index("slab);", start) + len("slab);")]
    sampler = stanli.Model(stan_code=f"{code} generated quantities {{ {shrunk} }}", data=data)
    options = {"chains": 2, "warmup": WARM_UP, "samples": draws, "delta": 0.9, "refresh": 0}
    seconds, fit = timed(partial(sampler.sample, **options))
    values, ess = fit.draws("b"), min(fit.summary().ess_bulk[-data["x"].shape[1] :])
    divergent = np.sum(fit.divergences) / (2 * draws)
    yield {
        "seconds": seconds,
        "ess": ess,
        "divergent": divergent,
        "means": values.mean((0, 1)).tolist(),
    }
