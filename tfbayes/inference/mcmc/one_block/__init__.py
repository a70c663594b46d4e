"""The one-block sampler of Knorr-Held and Rue (2002), for a few scales over many latent values.

Each proposal is a new draw of the scales, from a mixture that is fitted to their marginal
posterior, and then of all the latent values given those. One Metropolis-Hastings test, on the
problem's own density, accepts or rejects the whole. So a rough proposal costs only time.
"""
