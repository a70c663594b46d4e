"""Sweep the number of chains on CPU and GPU, beside NumPyro, to find where the GPU overtakes."""

from benchmarks import harness

MODELS = {"small": {"rows": 100, "parameters": 5}, "large": {"rows": 10_000, "parameters": 100}}
CHAINS = [4, 32, 256, 2048, 16_384]
NUM_DRAWS = 100
# Each framework takes the GPU where it sees one.
DEVICES = {"CPU": {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu"}, "GPU": {}}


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


def main():
    parser = harness.command_line(__doc__, repeats=1, limit=120, peers=True)
    parser.add_argument("--chains", nargs="+", type=int, default=CHAINS)
    options = parser.parse_args()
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
                    limit=options.limit,
                    **sweep,
                    **sizes,
                )
                rows += [[model, contender, device, *r] for r in to_rows(outcome, options.chains)]
            if "GPU" in outcomes:
                notes.append(f"{contender}, {model} model: {overtakes(*outcomes.values())}.")

    harness.save("gpu", results)
    print(f"Logistic regressions in float32, {NUM_DRAWS} warm-up steps and as many draws a chain.")
    print(f"ESS is the first weight's bulk ESS. Each sweep has {options.limit:g} s in all.")
    harness.print_table(
        ["Model", "Sampler", "Device", "Chains", "First (s)", "Warm (s)", "ESS a second"], rows
    )
    print("\n".join(notes))


if __name__ == "__main__":
    main()
