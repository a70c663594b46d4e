"""The forms in which methods evaluate a log density."""
