"""The search for a posterior's modes, and the check that a result has missed none."""
