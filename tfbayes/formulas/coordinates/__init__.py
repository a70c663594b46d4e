"""A regression's reparameterisation, as maps of plain numbers that a file can hold."""
