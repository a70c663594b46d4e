"""Two `MultiWorkerMirroredStrategy` workers against one process, each held to one core (Linux)."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks import harness

SIZES = {"rows": 20_000, "parameters": 20, "num_chains": 16, "num_draws": 500, "num_warmup": 200}


def enter_loopback_namespace():
    """Start this command again with no network but loopback. Return only if that can't be done."""
    if not shutil.which("unshare"):
        return
    for flags in ("-n", "-rn"):  # as root, then as root of a new user namespace
        isolated = ["unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        if subprocess.run([*isolated, "true"], capture_output=True).returncode == 0:
            again = [sys.executable, "-m", "benchmarks.workers", *sys.argv[1:], "--allow-listening"]
            os.execvp("unshare", [*isolated, *again])


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in held]


def run_workers(cores, options):
    """Run a worker on each core, all at once, and return their outcomes."""
    cluster = {"worker": free_addresses(len(cores))}

    def run(index):
        config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
        return harness.run(
            "scaling.worker",
            env={"TF_CONFIG": json.dumps(config), "no_proxy": "127.0.0.1"},
            cores=[cores[index]],
            limit=options.limit,
            repeats=options.repeats,
            distributed=len(cores) > 1,
            **SIZES,
        )

    with ThreadPoolExecutor(len(cores)) as pool:
        return list(pool.map(run, range(len(cores))))


def main():
    parser = harness.command_line(__doc__, repeats=1, limit=180)
    parser.add_argument(
        "--allow-listening",
        action="store_true",
        help="use the current network, where workers listen on every interface, unauthenticated",
    )
    options = parser.parse_args()
    if not hasattr(os, "sched_getaffinity") or len(cores := sorted(os.sched_getaffinity(0))) < 2:
        print("Skipped: this needs Linux and two cores.")
        return
    if not options.allow_listening:
        enter_loopback_namespace()
        print("Skipped: no loopback-only network namespace can be made. See --allow-listening.")
        return

    results = {count: run_workers(cores[:count], options) for count in (1, 2)}
    harness.save("workers", results)
    rows, warm = [], {}
    for count, outcomes in results.items():
        if errors := [outcome.error for outcome in outcomes if outcome.error]:
            rows.append([count, errors[0]])
            continue
        slowest = max((o.records[0] for o in outcomes), key=lambda record: record["warm"])
        warm[count] = slowest["warm"]
        speedup = f"{warm[1] / warm[count]:.2f}×" if 1 in warm else None
        rows.append([count, slowest["first"], warm[count], slowest["gradients"], speedup])
    print("A logistic regression:", ", ".join(f"{key}={size}" for key, size in SIZES.items()))
    harness.print_table(["Workers", "First (s)", "Warm (s)", "Gradients", "Speed-up"], rows)


if __name__ == "__main__":
    main()
