"""Calibrating and checking a network's result on held-out rows."""
