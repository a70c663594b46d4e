"""Formulas on public tables, beside the same fits in R."""
