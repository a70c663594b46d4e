"""Terms whose effects depend on one another: in time, in space, or by a known covariance."""
