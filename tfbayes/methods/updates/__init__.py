"""Adding rows to a result: the problem of all rows, and the shortcuts to its posterior."""
