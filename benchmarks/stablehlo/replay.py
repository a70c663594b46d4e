"""Run exported blocks on each of JAX's backends, check their results and time them.

It needs only JAX and NumPy. It prints a line of JSON for each case and backend, and fails if a case
without TF32 is wrong.
"""

import argparse
import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from jax.extend.backend import get_compile_options

from benchmarks.stablehlo import bundle

# In posterior sds. The last two leave room for the Monte Carlo error of both runs.
LIMITS = {"first_steps": 0.01, "mean_error": 0.25, "sd_error": 0.15}
LEAST_BLOCKS, MOST_BLOCKS = 3, 200


def compiled(path, device):
    module = path.with_suffix(".mlir").read_text()
    if device.platform != "cpu":  # tfbayes marks a small loop for fusion only on a CPU.
        module = re.sub(r'inlineable = "false", xla_cpu_small_call = "true"', "", module)
    return device.client.compile_and_load(module, [device], get_compile_options(1, 1))


def replay(path, device, program, seconds):
    facts, arrays = bundle.load(path)
    inputs, count = jax.device_put(arrays["inputs"], device), facts["state"]

    def advance(seed, steps):
        """As in tfbayes, the state stays on the device and the records come to the host."""
        inputs[facts["control"]] = jax.device_put(np.int32([0, seed, 0, 0, steps]), device)
        outputs = program.execute(inputs)
        inputs[:count] = outputs[:count]
        return dict(zip(facts["records"], map(np.asarray, outputs[count:]), strict=True))

    [expected], (mean, sd) = arrays["expected"], arrays["moments"]
    first = bundle.points(advance(0, len(expected)))[: len(expected)]
    # A quantile, since rounding can flip a decision to accept, and that chain is then elsewhere.
    gaps = np.abs(first - expected).reshape(-1, len(sd)) / sd
    found = {"first_steps": np.quantile(gaps.max(-1), 0.9)}

    blocks, times = [], []
    while len(times) < LEAST_BLOCKS or (sum(times) < seconds and len(times) < MOST_BLOCKS):
        began = time.perf_counter()
        blocks.append(advance(1 + len(blocks), facts["capacity"]))
        times.append(time.perf_counter() - began)
    # A batch pays for its longest trajectory. The other methods evaluate once a step.
    work = [k["n_steps"].max(1).sum() if "n_steps" in k else facts["capacity"] for k in blocks]
    found["steps"] = len(blocks) * facts["capacity"]
    found["evaluations_a_step"] = sum(work) / found["steps"]
    found["us_an_evaluation"] = 1e6 * np.median(np.divide(times, work))
    if "acceptance_rate" in blocks[0]:
        found["acceptance"] = np.mean([records["acceptance_rate"] for records in blocks])
    own_mean, own_sd = bundle.moments(blocks[len(blocks) // 3 :])  # Repeated chains part first.
    found["mean_error"] = np.max(np.abs(own_mean - mean) / sd)
    found["sd_error"] = np.max(np.abs(own_sd / sd - 1))
    ok = all(found[name] < limit for name, limit in LIMITS.items())
    return {name: float(f"{value:.4g}") for name, value in found.items()} | {"ok": ok}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=bundle.FOLDER)
    parser.add_argument("--cases", default="*", help="a glob pattern")
    parser.add_argument("--backends", nargs="+", default=sorted({"cpu", jax.default_backend()}))
    parser.add_argument("--seconds", type=float, default=2.0, help="for each case and backend")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    paths, wrong = sorted(options.folder.glob(f"{options.cases}.json")), []
    if not paths:
        parser.error(f"{options.folder} holds no such case. Run the export first.")
    for device in (jax.devices(backend)[0] for backend in options.backends):
        with ThreadPoolExecutor() as pool:  # Compiling takes longer than the runs.
            programs = list(pool.map(compiled, paths, [device] * len(paths)))
        for path, program in zip(paths, programs, strict=True):
            found = replay(path, device, program, options.seconds)
            print(json.dumps({"case": path.stem, "on": device.device_kind, **found}), flush=True)
            if not found["ok"] and not path.stem.endswith("tf32"):
                wrong.append(f"{path.stem} on {device.platform}")
    sys.exit(f"Wrong: {', '.join(wrong)}." if wrong else 0)
