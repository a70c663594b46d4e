"""Run the network benchmarks. oneDNN must be on, as it is by default, for convolutions' sake."""

import argparse
from pathlib import Path

from benchmarks import harness
from benchmarks.networks import (
    diamonds,
    fashion,
    hartmann,
    horizon,
    images,
    last_layer,
    segmentation,
    towers,
)


def stream():
    rows = []
    for megabytes in (40, 4000):
        outcome = harness.run("streams.memory", limit=900, megabytes=megabytes)
        rows += [[megabytes, *record.values()] for record in outcome.records]
    harness.print_table(["Stream (MB)", "Step", "Seconds", "Peak memory so far (MB)"], rows)


JOBS = {
    "hartmann": hartmann.main,
    "towers": towers.main,
    "segmentation": segmentation.main,
    "horizon": lambda: print(*horizon.six_steps_ahead(), sep="\n"),
    "last-layer": last_layer.main,
    "stream": stream,
    "diamonds": diamonds.main,
}
PARTS = ("images", *JOBS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=fashion.FOLDER, help="Fashion-MNIST's files")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--methods", nargs="+", choices=images.METHODS, help="only these, and no peers"
    )
    options = parser.parse_args()
    if "images" in options.parts:
        if not options.folder.is_dir():
            parser.error(f"{options.folder} is missing. Install Debian's dataset-fashion-mnist.")
        images.main(options.folder, options.methods)
    for name, job in JOBS.items():
        if name in options.parts:
            job()


if __name__ == "__main__":
    main()
