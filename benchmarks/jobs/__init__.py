"""What each contender runs, in a process of its own: generators of records for `harness.run`.

Imports stay at the top of each module, so that no timing includes them.
"""
