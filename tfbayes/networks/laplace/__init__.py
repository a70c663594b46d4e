"""Making the Gaussian of a network's Laplace fit: its curvature, prior and noise, and more rows."""
