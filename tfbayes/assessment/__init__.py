"""How well a result predicts: leave-one-out cross-validation, scores, and comparing models."""
