"""Warm time and peak memory of a logistic regression, at one size and at ten times each part."""

from benchmarks import harness

USUAL = {"rows": 1000, "draws": 500, "chains": 8, "parameters": 10, "prediction_rows": 2000}
COLUMNS = {
    "warm": "Sampling (s)",
    "gradients": "Gradients",
    "predict": "Prediction (s)",
    "memory": "Peak memory over imports (MB)",
}


def main():
    options = harness.command_line(__doc__, repeats=1, limit=120).parse_args()
    cases = {"usual": USUAL}
    cases |= {f"10 × {k.replace('_', ' ')}": USUAL | {k: 10 * USUAL[k]} for k in USUAL}
    outcomes = {
        title: harness.run("scaling.growth", **vars(options), **sizes)
        for title, sizes in cases.items()
    }
    harness.save("growth", outcomes)

    def cell(record, key):
        text = f"{record[key]:,.0f}" if record[key] >= 100 else f"{record[key]:.3g}"
        usual = outcomes["usual"].records
        return f"{text} ({record[key] / usual[0][key]:.1f}×)" if usual else text

    rows = [
        [title, o.error] if o.error else [title, *(cell(o.records[0], key) for key in COLUMNS)]
        for title, o in outcomes.items()
    ]
    print("The usual size:", ", ".join(f"{n:,} {k.replace('_', ' ')}" for k, n in USUAL.items()))
    harness.print_table(["Size", *COLUMNS.values()], rows)


if __name__ == "__main__":
    main()
