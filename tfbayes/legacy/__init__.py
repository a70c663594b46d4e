"""All that reads the files of formats 1 to 3. Only `storage` calls it.

The numbers computed here are part of the file format, so they must not follow today's defaults.
"""
