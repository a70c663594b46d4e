"""Problems: what users describe, and its flat, unconstrained view. Private."""
