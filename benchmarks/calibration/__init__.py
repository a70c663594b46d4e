"""Whether the samplers are calibrated, and whether the verdicts tell right from wrong."""
