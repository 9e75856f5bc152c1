"""The plain data that passes between the engine's parts. Needs no JAX."""
