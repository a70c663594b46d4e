"""Check that a wheel holds the package's code and `py.typed`, and nothing else."""

import sys
import zipfile


def main(path: str) -> None:
    with zipfile.ZipFile(path) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    needed = {"tfbayes/py.typed", "tfbayes/__main__.py"}
    code = {name for name in names if name.startswith("tfbayes/") and name.endswith(".py")}
    tests = {name for name in code if "/tests/" in name or "/test_" in name}
    if missing := needed - names:
        sys.exit(f"The wheel lacks {sorted(missing)}.")
    if stray := (names - code - needed) | tests:
        sys.exit(f"The wheel should not hold {sorted(stray)}.")
    print(f"The wheel holds {len(code)} modules and py.typed.")


if __name__ == "__main__":
    main(sys.argv[1])
