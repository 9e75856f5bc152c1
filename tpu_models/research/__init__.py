"""Tools for studying a model."""
