"""The distributions that families need and TFP lacks."""
