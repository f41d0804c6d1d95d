"""The public functions (`functions`), and their implementations, which take a `CallConfig`."""
