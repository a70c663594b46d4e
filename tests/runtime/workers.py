"""Starting real workers. They listen on every interface, so only with no network but loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys

# Under `jobs.PATIENCE`, which is not imported because that would start TensorFlow here.
PATIENCE = 580


def loopback_only():
    """The words that put a command in such a namespace, or None if none can be made."""
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        prefix = ["unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return None


def require_loopback_only():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("This must run in a network namespace that has only loopback.")


def start(module, folder, first_port, fates):
    """Run a worker for each fate, and print what each told and how it ended."""
    cluster = {"worker": [f"127.0.0.1:{first_port + index}" for index in range(len(fates))]}
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    tasks = (
        {"cluster": cluster, "task": {"type": "worker", "index": k}} for k in range(len(fates))
    )
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", f"tests.runtime.{module}", folder, fate],
            env=environment | {"TF_CONFIG": json.dumps(task)},
            stdout=subprocess.PIPE,
        )
        for task, fate in zip(tasks, fates, strict=True)
    ]
    try:
        lines = [worker.communicate(timeout=PATIENCE)[0].splitlines() for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    facts = [{k: v for line in each for k, v in json.loads(line).items()} for each in lines]
    outcome = {"facts": facts, "codes": [worker.returncode for worker in workers]}
    print(json.dumps(outcome), flush=True)
