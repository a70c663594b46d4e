"""Tune each case on the CPU, and write its block as StableHLO, with inputs and expected results."""

import argparse
from functools import partial
from pathlib import Path

import tensorflow as tf

from benchmarks.stablehlo import bundle
from benchmarks.stablehlo.capture import blocks_of, lower, widened
from benchmarks.stablehlo.cases import CASES


def write(folder, name, block, moments, **facts):
    module, inputs, records = lower(block)
    expected = bundle.points(records)
    facts |= {"records": list(records), "capacity": len(expected), "state": len(block.state)}
    facts["control"] = len(tf.nest.flatten((block.state, block.shared)))
    groups = {"inputs": inputs, "expected": [expected[: bundle.CHECKED_STEPS]], "moments": moments}
    bundle.save(folder, name, module, facts, **groups)
    print(name, facts, flush=True)


def export(folder, name, case):
    call = partial(case.call, seed=0, progress=False)
    blocks = blocks_of(call)
    tuned = blocks[-1]
    # The blocks of a stage share one set of tensors, and the last stage makes the result.
    moments = case.exact or bundle.moments([k.records for k in blocks if k.shared is tuned.shared])
    if not case.chains:
        write(folder, name, tuned, moments)
        return
    [default] = blocks_of(partial(call, num_chains=None), first_only=True)
    default_chains = len(default.state["position"])
    for chains in case.chains:
        [first] = blocks_of(partial(call, num_chains=chains), first_only=True)
        block = widened(tuned, first.program, chains)
        write(folder, f"{name}-{chains:05}", block, moments, default_chains=default_chains)
        if case.with_tf32:
            write(folder, f"{name}-{chains:05}-tf32", block._replace(tf32=True), moments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=bundle.FOLDER)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    for name in options.cases:
        export(options.folder, name, CASES[name]())
