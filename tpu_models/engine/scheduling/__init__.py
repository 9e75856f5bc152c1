"""Which tokens go into each step, and which pages they use. Needs no JAX."""
