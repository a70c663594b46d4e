"""Three workers on uneven shards. One is killed; two go on; their chief is killed; three finish."""

import os
import signal
import sys

from tests.runtime import workers

OPTIONS = {"num_chains": 24, "num_warmup": 60, "num_draws": 200, "seed": 1}
KILLED_AT = {"first": 30, "second": 100}


def regression(names, opened=None):
    import tfbayes as tb
    from tests import shards

    return tb.regression("level ~ x + (1 | group)", shards.table(names, opened))


def network(names, opened=None):
    from tests import shards

    rows = shards.pairs(names, opened=opened).map(lambda x, y: (x[:, None], y))
    validation = shards.X[::30, None] + 0.01, shards.CLASS[::30]
    return shards.classifier(rows, validation=validation)


def every_method(folder, strategy):
    import numpy as np

    import tfbayes as tb
    from tests import shards
    from tests.runtime import jobs

    names, opened, options = shards.files(folder), set(), {"strategy": strategy, "seed": 1}
    worker = strategy.cluster_resolver.task_id
    model = shards.logistic(shards.pairs(names, opened=opened))
    results = {
        "laplace": tb.fit_laplace(model, **options),
        "vi": tb.fit_vi(model, num_steps=800, **options),
        "stochastic": tb.sample(model, method="stochastic", target_ess=1000, **options),
        "regression": tb.fit_laplace(regression(names, opened), **options),
        "network": tb.fit_laplace(network(names, opened), **options),
    }
    for name, result in results.items():
        result.save(f"{folder}/{name}-{worker}.npz")
    prediction = results["laplace"].predict(shards.pairs(names, opened=opened), strategy=strategy)
    if worker == 0:  # By itself.
        np.save(f"{folder}/means.npy", prediction.mean())
    jobs.tell(score=prediction.log_prob(shards.CLASS).sum().item(), opened=sorted(opened))
    faults = {
        "other rows": lambda: tb.fit_laplace(
            shards.logistic(shards.X + worker, shards.CLASS), **options
        ),
        "other seeds": lambda: tb.sample(model, strategy=strategy, seed=worker),
    }
    for name, fault in faults.items():
        try:
            fault()
        except tb.ModelError as error:
            jobs.tell(**{name: str(error)})


def work(folder, fate):
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    import tfbayes as tb
    from tests import shards
    from tests.runtime import jobs, victim
    from tfbayes.runtime.checkpoints import folder as checkpoint
    from tfbayes.runtime.replicas import Replicas
    from tfbayes.runtime.runner import Runner

    shards.shrink_memory()
    if fate == "last":
        every_method(folder, strategy)
    blocks, run = [], Replicas.run
    Replicas.run = lambda *arguments: blocks.append(1) or run(*arguments)
    checkpoint._SAVE_SECONDS, Runner._affordable_steps = 0.0, lambda *_: 10
    if fate in KILLED_AT:
        victim.at(("sampling", KILLED_AT[fate]), lambda: os.kill(os.getpid(), signal.SIGKILL))
    model = shards.logistic(shards.pairs(shards.files(folder)))
    try:
        result = tb.sample(model, strategy=strategy, checkpoint=f"{folder}/run", **OPTIONS)
        jobs.tell(digest=jobs.digest(result), blocks=len(blocks), split=result.info["split"])
    except tb.InferenceError as error:
        jobs.tell(error=str(error))


if __name__ == "__main__":
    workers.require_loopback_only()
    if len(sys.argv) > 2:
        work(*sys.argv[1:])
    else:
        rounds = [("other", "other", "first"), ("second", "other"), ("last",) * 3]
        for index, fates in enumerate(rounds):
            workers.start("sharded_cluster", sys.argv[1], 20001 + 10 * index, fates)
