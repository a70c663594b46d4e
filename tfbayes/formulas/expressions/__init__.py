"""The code inside a formula: its syntax, its functions, and its value at any rows."""
