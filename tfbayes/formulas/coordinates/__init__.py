"""The flat coordinates of a regression: maps of plain numbers, which a file can hold."""
