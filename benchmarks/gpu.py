"""The whole picture on a GPU: chains beside NumPyro, hierarchies, networks, and both splits."""

import functools
import itertools
import tempfile
from statistics import median

from benchmarks import harness, posteriordb, splits

MODELS = {"small": {"rows": 100, "parameters": 5}, "large": {"rows": 10_000, "parameters": 100}}
CHAINS = [4, 32, 256, 2048, 16_384]
NUM_DRAWS, SWEEP_SECONDS = 100, 120
# Each framework takes the GPU where it sees one.
DEVICES = {"CPU": {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu"}, "GPU": {}}
HIERARCHICAL_FORMULAS = ("sleepstudy", "cbpp", "Penicillin", "VerbAgg")
NETWORK_METHODS = ("Laplace, last layer", "Laplace, all weights", "`fit_vi`", "`sample`")


def overtakes(cpu, gpu):
    """Say from which number of chains the GPU gives more effective draws a second."""
    cpu_rates = {record["chains"]: record["ess"] / record["warm"] for record in cpu.records}
    for record in gpu.records:
        chains = record["chains"]
        if chains not in cpu_rates:
            return f"the GPU does not overtake below {chains:,} chains, where the CPU {cpu.error}"
        if record["ess"] / record["warm"] > cpu_rates[chains]:
            return f"the GPU overtakes the CPU at {chains:,} chains"
    return "the GPU does not overtake the CPU in the runs that finished"


def to_rows(outcome, chains):
    """A row for each number of chains that finished, and one for the first that did not."""
    for record in outcome.records:
        yield [record["chains"], record["first"], record["warm"], record["ess"] / record["warm"]]
    if unfinished := chains[len(outcome.records) :]:
        yield [unfinished[0], outcome.error]


def chains(options, _):
    sweep = {"chains": options.chains, "num_draws": NUM_DRAWS, "repeats": options.repeats}
    contenders = {"tfbayes": ("scaling", None), "NumPyro": ("with_numpyro", options.peers_python)}

    rows, notes, results = [], [], {}
    for contender, (module, python) in contenders.items():
        found = harness.run(f"{module}.gpus", python=python).records
        devices = ["CPU", "GPU"] if found and found[0]["count"] else ["CPU"]
        if "GPU" not in devices:
            notes.append(f"{contender} sees no GPU: only its CPU half was run.")
        for model, sizes in MODELS.items():
            outcomes = results[f"{contender}, {model}"] = {}
            for device in devices:
                outcome = outcomes[device] = harness.run(
                    f"{module}.chain_sweep",
                    python=python,
                    env=DEVICES[device],
                    limit=SWEEP_SECONDS,
                    **sweep,
                    **sizes,
                )
                rows += [[model, contender, device, *r] for r in to_rows(outcome, options.chains)]
            if "GPU" in outcomes:
                notes.append(f"{contender}, {model} model: {overtakes(*outcomes.values())}.")

    print(f"Logistic regressions in float32, {NUM_DRAWS} warm-up steps and as many draws a chain.")
    print(f"ESS is the first weight's bulk ESS. Each sweep has {SWEEP_SECONDS} s in all.")
    harness.print_table(
        ["Model", "Sampler", "Device", "Chains", "First (s)", "Warm (s)", "ESS a second"], rows
    )
    print("\n".join(notes))
    return results


def hierarchies(options, devices):
    jobs = {name: ("with_formulas.formula", {}) for name in HIERARCHICAL_FORMULAS}
    if options.posteriordb:
        job = "with_tfbayes.posterior", {"folder": options.posteriordb}
        jobs |= dict.fromkeys(posteriordb.HIERARCHIES, job)
    rows = []
    for (name, (job, arguments)), device in itertools.product(jobs.items(), devices):
        limits = {"limit": options.limit, "repeats": options.repeats}
        outcome = harness.run(job, env=DEVICES[device], name=name, **limits, **arguments)
        figures = [outcome.error]
        if not outcome.error:
            first, *warm = outcome.records
            rate = median(each["ess"] / each["seconds"] for each in warm)
            figures = [first["seconds"], rate, all(each["passed"] for each in outcome.records)]
        rows.append([name, device, *figures])
    harness.print_table(
        ["Model", "Device", "First (s)", "ESS a second, warm", "Verdicts pass"], rows
    )
    return rows


def networks(options, devices):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        run = functools.partial(harness.run, limit=options.limit, folder=folder)
        run("sharing.write_images", env=splits.WITH_ONEDNN)
        for name, device in itertools.product(options.methods, devices):
            outcome = run(
                "with_networks.method", env=DEVICES[device] | splits.WITH_ONEDNN, name=name
            )
            rows.append(
                [name, device, *([outcome.error] if outcome.error else outcome.records[0].values())]
            )
    header = ["LeNet-5", "Device", "Fit (s)", "Predict 10,000 (s)", "Test NLL", "Verdict passes"]
    harness.print_table(header, rows)
    return rows


def both_splits(options, _):
    def launch(job, is_shared, **arguments):
        strategy = "devices" if is_shared else None
        return [harness.run(job, limit=options.limit, strategy=strategy, **arguments)]

    print("One device against all GPUs or, with fewer than two, against two halves of the CPU.")
    return splits.compare(launch, options.jobs, options)


PARTS = {"chains": chains, "hierarchies": hierarchies, "networks": networks, "splits": both_splits}


def main():
    parser = harness.command_line(__doc__, repeats=1, limit=1200, peers=True)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--chains", nargs="+", type=int, default=CHAINS)
    parser.add_argument("--methods", nargs="+", choices=NETWORK_METHODS, default=NETWORK_METHODS)
    splits.add_options(parser, rounds=1)
    parser.add_argument("--posteriordb", help="a clone of it, to add its five hierarchies")
    options = parser.parse_args()
    count = harness.run("scaling.gpus").records[0]["count"]
    print(f"TensorFlow sees {count} GPUs." + " Every figure is a CPU's." * (not count))
    devices = ["CPU", "GPU"] if count else ["CPU"]
    harness.save("gpu", {name: PARTS[name](options, devices) for name in options.parts})


if __name__ == "__main__":
    main()
