"""A small compiler for functions of one point, such as a log density.

TensorFlow takes about 2,000 times as long to trace a small op as to run it, and its gradients and
`vectorized_map` each trace every op again. So a function is traced once, and read into light
`Node`s. Those are simplified, differentiated, given a batch axis and written back as a graph.
"""
