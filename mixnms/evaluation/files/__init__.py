"""Candidates, annotations and results, and the files that hold them."""
