"""Plots of a prediction, and the figures of all plots. matplotlib is imported on first use."""
