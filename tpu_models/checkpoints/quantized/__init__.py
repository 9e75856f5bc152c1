"""Quantizing a checkpoint while it loads, and calibrating the rounding on a text."""
