"""Parameters: their names, priors, constraints and starting values."""
