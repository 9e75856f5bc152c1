"""Whether and how a model fits a TPU slice, from its config alone and on any machine."""
