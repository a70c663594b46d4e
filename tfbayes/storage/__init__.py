"""Opening what users stored: results, and the checkpoints of runs."""
