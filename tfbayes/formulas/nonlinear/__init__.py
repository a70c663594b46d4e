"""Regression on a curve that is not linear in its parameters."""
