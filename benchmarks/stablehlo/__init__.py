"""The compiled blocks as StableHLO, for a machine that has JAX but no TensorFlow."""
