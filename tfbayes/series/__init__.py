"""`time_series`: the models of `tfp.sts`, by a Kalman filter of our own."""
