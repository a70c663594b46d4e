"""A regression's coefficients and effects as one Gaussian, given its scales."""
