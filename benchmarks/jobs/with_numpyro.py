"""NumPyro's NUTS, driven by hand because `MCMC.run` compiles again at every call."""

import functools

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import NUTS

from benchmarks import problems
from benchmarks.harness import first_and_warm
from benchmarks.jobs import numpyro_models
from benchmarks.trials import Trials, smallest_ess


def _sampler(kernel, over_chains, *, num_chains, num_warmup, block):
    """Return `sample(seed, num_draws)`. One program of `block` steps serves any length of run."""
    start = over_chains(lambda key: kernel.init(key, num_warmup, None, (), {}))

    def step(state, _):
        state = kernel.sample(state, (), {})
        return state, (kernel.postprocess_fn((), {})(state.z), state.num_steps)

    advance = over_chains(lambda state: jax.lax.scan(step, state, length=block))

    def sample(seed, num_draws):
        state = start(jax.random.split(jax.random.PRNGKey(seed), num_chains))
        # A weakly typed start would make the second block compile again.
        state = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), state)
        blocks = []
        for _ in range(0, num_warmup + num_draws, block):
            state, trace = advance(state)
            blocks.append(trace)
        draws, steps = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *blocks)
        return {key: value[:, num_warmup:] for key, value in draws.items()}, steps.sum()

    return sample


def posterior(folder, name, repeats):
    # A device for each chain uses every core, and no chain waits for another's tree.
    numpyro.set_host_device_count(4)
    numpyro.enable_x64()
    trials = Trials(folder, name)
    kernel = NUTS(functools.partial(getattr(numpyro_models, name), **trials.data), dense_mass=True)
    sample = _sampler(kernel, jax.pmap, num_chains=4, num_warmup=500, block=100)
    yield from trials.run(sample, setting="dense", setup=0.0, repeats=repeats)


def chain_sweep(rows, parameters, chains, num_draws, repeats):
    x, y = problems.logistic_data(rows, parameters)

    def model():
        weights = numpyro.sample("weights", dist.Normal().expand([parameters]))
        numpyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y.astype(int))

    for num_chains in chains:
        sample = _sampler(
            NUTS(model),
            lambda function: jax.jit(jax.vmap(function)),
            num_chains=num_chains,
            num_warmup=num_draws,
            block=num_draws,
        )
        times, (draws, _) = first_and_warm(functools.partial(sample, num_draws=num_draws), repeats)
        yield times | {"chains": num_chains, "ess": smallest_ess([draws["weights"][..., 0]])}


def gpus():
    yield {"count": sum(device.platform == "gpu" for device in jax.devices())}
