"""From a result to the answer: averages, contrasts, slopes, R² and sensitivity to the prior."""
