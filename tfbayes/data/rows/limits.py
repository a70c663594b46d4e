"""How much of a dataset is held in memory at once. Read these as `limits.NAME`, not by import."""

# A dataset up to this size is held whole. A larger one is streamed.
RESIDENT_BYTES = 2**27
# What a pass reads at a time, and the window that mini-batches are shuffled within.
CHUNK_BYTES, WINDOW_BYTES = 2**23, 2**25
# The sample that stands for a streamed dataset: its size in bytes, and the bounds on its rows.
SAMPLE_BYTES, LEAST_SAMPLED, MOST_SAMPLED = 2**25, 256, 2**14
