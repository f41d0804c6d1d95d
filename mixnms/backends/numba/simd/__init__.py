"""Vector types and memory for the CPU kernels. Nothing here knows about boxes."""
