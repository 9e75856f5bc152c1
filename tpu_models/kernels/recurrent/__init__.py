"""Layers that keep a state of fixed size in place of keys and values. C is the tokens of a chunk here."""
