"""Speed benchmarks and accuracy checks. Run each from the root as `python -m benchmarks.NAME`."""

import os

# TensorFlow reads these on import, and every benchmark passes through here first.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
