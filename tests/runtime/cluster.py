"""Two workers with chains of their own, one of which is killed, and then both again."""

import os
import signal
import sys

from tests.runtime import workers

METHODS = ("fit_vi", "metropolis_hastings")


def work(folder, dies):
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    import tfbayes as tb
    from tests.runtime import jobs, victim
    from tfbayes.runtime.checkpoints import folder as checkpoint

    options, facts = {"strategy": strategy}, {}
    if dies == "nobody":
        for method in METHODS:
            facts[method] = jobs.digest(
                jobs.call(method, checkpoint=f"{folder}/{method}", **options)
            )
        facts["no seed"] = jobs.digest(jobs.call(METHODS[-1], seed=None, num_warmup=0, **options))
        return jobs.tell(**facts)
    jobs.tell(unbroken=jobs.digest(jobs.call(METHODS[-1], **options)))
    checkpoint._SAVE_SECONDS = 0.0
    if dies == "this":
        victim.at(("warm-up", 250), lambda: os.kill(os.getpid(), signal.SIGKILL))
    try:
        jobs.call(METHODS[-1], checkpoint=f"{folder}/{METHODS[-1]}", **options)
    except tb.InferenceError as error:
        jobs.tell(error=str(error))
    return None


if __name__ == "__main__":
    workers.require_loopback_only()
    if len(sys.argv) > 2:
        work(*sys.argv[1:])
    else:  # The namespace is new, so every port is free.
        workers.start("cluster", sys.argv[1], 20001, ("other", "this"))
        workers.start("cluster", sys.argv[1], 20003, ("nobody", "nobody"))
