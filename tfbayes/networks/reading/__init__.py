"""Reading `x` and `y`, and matching them with a network's inputs and outputs."""
