"""All that reads the files of formats 1 to 3. Only `storage` calls it.

What it computes is file format, so it must not follow changes in the rest of the package.
"""
