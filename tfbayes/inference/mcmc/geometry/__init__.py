"""Fitting the mass matrix and reparameterisation that whiten a posterior, on the host."""
