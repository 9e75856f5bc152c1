"""Reading and changing a model's activations."""
