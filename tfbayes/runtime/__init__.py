"""Compiling and running blocks of steps. Private."""
