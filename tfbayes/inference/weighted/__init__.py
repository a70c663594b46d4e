"""Methods that weight independent draws or particles."""
