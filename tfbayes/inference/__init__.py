"""The methods: each checks, tunes, runs and judges. Private; see `tfbayes` for names."""
