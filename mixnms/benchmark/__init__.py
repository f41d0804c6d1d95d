"""Times mixnms against other libraries, in one process, taking turns. Needs the `eval` extra."""
