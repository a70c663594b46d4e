"""`tb.sample` on a logistic regression of any size, with any number of chains."""

import functools

import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from benchmarks import problems
from benchmarks.harness import first_and_warm, peak_megabytes

tfd = tfp.distributions


def logistic_model(parameters, *data):
    return tb.Model(
        {"weights": tfd.Sample(tfd.Normal(0.0, 1.0), parameters)},
        lambda p, x: tfd.Bernoulli(logits=tf.linalg.matvec(x, p["weights"]), dtype=tf.float32),
        *data,
    )


def _model(rows, parameters):
    return logistic_model(parameters, *problems.logistic_data(rows, parameters))


def _time(model, repeats, **options):
    sample = functools.partial(tb.sample, model, progress=False, **options)
    times, posterior = first_and_warm(lambda seed: sample(seed=seed), repeats)
    return times | {"gradients": posterior.info["num_gradients"]}, posterior


def growth(rows, draws, chains, parameters, prediction_rows, repeats):
    imports = peak_megabytes()
    model = _model(rows, parameters)
    times, posterior = _time(model, repeats, num_chains=chains, num_draws=draws, num_warmup=200)
    new_x, _ = problems.logistic_data(prediction_rows, parameters)

    def predict(_):
        prediction = posterior.predict(new_x)
        return prediction.mean(), prediction.variance()

    predicting, _ = first_and_warm(predict, repeats)
    yield times | {"predict": predicting["warm"], "memory": peak_megabytes() - imports}


def chain_sweep(rows, parameters, chains, num_draws, repeats):
    # Imported here so that ArviZ stays out of the other jobs' memory and time.
    from benchmarks.trials import smallest_ess

    model = _model(rows, parameters)
    for count in chains:
        times, result = _time(
            model, repeats, num_chains=count, num_draws=num_draws, num_warmup=num_draws
        )
        yield times | {"chains": count, "ess": smallest_ess([result.draws["weights"][..., 0]])}


def gpus():
    yield {"count": len(tf.config.list_physical_devices("GPU"))}
