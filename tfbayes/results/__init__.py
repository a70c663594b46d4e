"""Result types, diagnostics, plots, storage and export. Private; see `tfbayes` for names."""
