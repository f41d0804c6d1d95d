"""Configs, the methods that they name, and running them side by side."""
