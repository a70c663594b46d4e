"""The regularised horseshoe prior on coefficients, and the Gibbs sampler for it."""
