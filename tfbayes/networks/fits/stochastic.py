"""Mini-batch chains over a network's weights: their budget, and a verdict on their predictions."""

import math

import numpy as np

from tfbayes.annotations import Nest
from tfbayes.diagnostics import checks, convergence
from tfbayes.diagnostics.verdict import Doubt
from tfbayes.inference.core.run import Run
from tfbayes.inference.mcmc.chains import default_num_chains, require_even_split
from tfbayes.inference.mcmc.drawing import require_room
from tfbayes.inference.mcmc.policy import ChainOptions, Findings
from tfbayes.inference.stochastic.anchored import sample_anchored
from tfbayes.inference.stochastic.batch_schedule import BATCH_SIZE, BatchOptions, BatchSchedule
from tfbayes.inference.stochastic.cyclical import Cycles, cyclical_stepper
from tfbayes.networks.fits.monitor import LEAST_DRAWS, PredictionMonitor, median_convergence
from tfbayes.networks.fits.start import explained, notes_on, trained_start
from tfbayes.networks.network import BayesianNetwork
from tfbayes.networks.validation.calibrate import calibrated
from tfbayes.results.posterior import Posterior

# Past this many numbers in a pass over the rows, HMC could afford only a few thousand gradients.
_TOO_EXPENSIVE_FOR_ALL_ROWS = 2**24
# A chain takes this many epochs, or as many more as this many numbers pay for, up to so many steps.
_LEAST_EPOCHS, _NUMBERS_A_CHAIN, _MOST_STEPS = 22, 1e10, 200_000
# Kept networks: the fewest and the most for a chain, and the fewest steps between two of them.
_LEAST_KEPT, _MOST_KEPT, _SHORTEST_CYCLE = 10, 100, 100
_WARM_UP_SHARE = 0.1
# Chains that only drift, or never meet, give about 2.3.
_MAX_R_HAT_OF_FEW = 1.9
_UNCHECKED = (
    "Mini-batch chains have no acceptance test, and they all start from one trained network. "
    "Nothing shows that they reached the posterior, or a different solution. Judge the predictions "
    "on held-out rows, with validation or score.",
)


def prefers_batches(network: BayesianNetwork) -> bool:
    cost = network.weights.row_cost * network.rows.count
    is_costly = cost > _TOO_EXPENSIVE_FOR_ALL_ROWS
    return bool(network.rows.source) or (is_costly and not network.is_linear)


def network_stochastic(
    run: Run[BayesianNetwork], options: ChainOptions, batches: BatchOptions
) -> Posterior:
    network = run.problem.structure
    if network.is_linear:
        return calibrated(sample_anchored(run, options, batches), network)
    batch = min(batches.batch_size or BATCH_SIZE, network.rows.count)
    count = options.num_chains or default_num_chains(run, 2 if network.weights.is_expensive else 4)
    # XLA's batched matrix products are slow on a CPU, so give each of a few chains a thread.
    is_threaded = run.replicas.on_cpu and run.num_parts == 1 and count <= 8
    replicas = count if is_threaded else run.num_parts
    require_even_split(count, replicas)
    stepper = cyclical_stepper(run, count, replicas, batch)
    epoch, step_cost = network.rows.count / batch, stepper.cost * replicas / count
    steps = max(_LEAST_EPOCHS * epoch, min(_NUMBERS_A_CHAIN / step_cost, _MOST_STEPS))
    steps = batches.num_epochs * epoch if batches.num_epochs else steps
    kept, dropped, cycle = _plan(network, options, steps, count)
    require_room(run, count, kept + dropped)
    schedule = BatchSchedule(run, stepper, batch)
    if (phase := schedule.resumed_phase()) is None:
        starts, size = np.tile(trained_start(run), (count, 1)), (kept + dropped, cycle)
        cycles = Cycles(temperature=batches.temperature or run.checkpoint.temperature)
        phase = cycles.phase(run, starts, replicas, batch, network.flat_scales(), size)
    temperature = float(phase.numbers["temperature"])
    unchecked = _UNCHECKED + notes_on(temperature)

    def posterior(positions: np.ndarray, doubts: list[Doubt], info: dict[str, Nest]) -> Posterior:
        values = run.constrain(positions.swapaxes(0, 1))
        return Posterior(run.report(doubts, info, unchecked=unchecked), values, None, {}, "markov")

    run.recover = lambda: (
        (k := schedule.so_far()) and posterior(k["position"], [checks.INTERRUPTED], {})
    )
    run.progress.begin("sampling", phase.steps)
    state, positions = schedule.follow(phase)
    positions = positions[-kept:]
    doubts, info = _judge(run, positions)
    info |= network.facts | {
        "method": "stochastic",
        **run.split_facts,
        "batch_size": batch,
        "likelihood_temperature": temperature,
        "num_epochs": phase.steps * batch / network.rows.count,
        "num_gradients": run.num_gradients + count * phase.steps,
        "prior_scale": network.learned_scales(np.mean(np.square(positions), (0, 1))),
    }
    doubts += checks.invalid_density(state["invalid"].sum(), run.remedies)
    return calibrated(posterior(positions, doubts, info), network)


def _plan(
    network: BayesianNetwork, options: ChainOptions, steps: float, num_chains: int
) -> tuple[int, int, int]:
    """Split a chain's `steps`: the cycles to keep, the warm-up cycles, and the steps in a cycle."""
    affordable = network.affordable_draws
    most = max(affordable // num_chains, _LEAST_KEPT) if affordable else _MOST_KEPT
    possible = steps * (1 - _WARM_UP_SHARE) // _SHORTEST_CYCLE
    kept = options.num_draws or int(np.clip(possible, 1, most))
    dropped = round(kept * _WARM_UP_SHARE)
    cycle = max(round(steps / (kept + dropped)), 1)
    if options.num_warmup is not None:
        dropped = math.ceil(options.num_warmup / cycle)
    return kept, dropped, cycle * options.thin


def _judge(run: Run[BayesianNetwork], positions: np.ndarray) -> Findings:
    """Check that the chains kept the fit and mixed. `positions` are [draw, chain, dim]."""
    network, remedy = run.problem.structure, "Raise num_epochs"
    before, after = explained(network, run.start[None]), explained(network, positions[-1])
    if not after >= max(0.01, 0.5 * before):
        sentence = (
            f"The chains have lost the fit: they explain {max(after, 0):.0%} of the variance of y, "
            f"where the network explained {max(before, 0):.0%}. Either x says little about y, or "
            "the gradients are too noisy: scale x and y, or raise batch_size."
        )
        return [Doubt("collapsed", sentence)], {}
    if len(positions) < convergence.MIN_DRAWS:
        sentence = f"{len(positions)} networks a chain are too few to judge. {remedy}."
        return [Doubt("too_few_draws", sentence)], {}
    predictions, _ = PredictionMonitor(network)(run.constrain(positions.swapaxes(0, 1)))
    doubts, info = median_convergence(convergence.measure(predictions), remedy)
    if len(positions) >= LEAST_DRAWS:
        return doubts, info
    # So few draws cannot show convergence, but they can show chains that have barely moved.
    if info["r_hat"] <= _MAX_R_HAT_OF_FEW:
        return [], info
    sentence = (
        f"The chains move too slowly: the median prediction has R-hat {info['r_hat']:.2f} (at most "
        f"{_MAX_R_HAT_OF_FEW} for so few networks), so its spread is too small. {remedy}."
    )
    return [Doubt("r_hat", sentence)], info
