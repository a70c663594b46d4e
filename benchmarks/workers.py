"""Two `MultiWorkerMirroredStrategy` workers against one process, each held to one core (Linux)."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks import harness, splits

MODELLED_ROWS, MODELLED_WORKERS = (10**5, 10**6, 10**7, 10**8, 10**9), (2, 4, 8, 16, 32, 64)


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


def run_workers(cores, job, env=None, **arguments):
    """Run a worker on each core, all at once, and return their outcomes."""
    cluster = {"worker": free_addresses(len(cores))}

    def run(index):
        config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
        own = {"TF_CONFIG": json.dumps(config), "no_proxy": "127.0.0.1"}
        return harness.run(job, env=own | (env or {}), cores=[cores[index]], **arguments)

    with ThreadPoolExecutor(len(cores)) as pool:
        return list(pool.map(run, range(len(cores))))


def print_model(rounds, reduction):
    """A ring of W workers takes W - 1 times as long over a small sum as a ring of two."""
    gradients = rounds[0][0][0].records[0]["gradients"] / splits.NUM_CHAINS
    row = median(splits.seconds(rounds, "warm")[:, 0]) / gradients / splits.ROWS
    print(
        f"A row takes {row * 1e9:.0f} ns of a gradient, and a reduction {reduction * 1e3:.2f} ms."
    )
    print("The speed-ups below are a model, not measurements.")
    table = [
        [
            f"{rows:,}",
            *(row * rows / (row * rows / k + reduction * (k - 1)) for k in MODELLED_WORKERS),
            round((row * rows / reduction) ** 0.5),
        ]
        for rows in MODELLED_ROWS
    ]
    harness.print_table(["Rows", *map(str, MODELLED_WORKERS), "Fastest with"], table)


def main():
    parser = harness.command_line(__doc__, repeats=5, limit=900)
    splits.add_options(parser, rounds=3)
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

    def launch(job, is_shared, **arguments):
        strategy = "workers" if is_shared else None
        return run_workers(
            cores[: 1 + is_shared], job, limit=options.limit, strategy=strategy, **arguments
        )

    results = splits.compare(launch, options.jobs, options)
    sizes = [splits.NUM_CHAINS * (count + 1) for count in (splits.PARAMETERS, 10**5)]
    small, large = run_workers(cores[:2], "sharing.reduction", sizes=sizes)[0].records
    harness.save("workers", results | {"reduction": [small, large]})
    print(f"A reduction for 100,000 parameters takes {large['seconds'] * 1e3:.0f} ms.")
    if "rows" in results and not splits.errors(results["rows"]):
        print_model(results["rows"], small["seconds"])


if __name__ == "__main__":
    main()
