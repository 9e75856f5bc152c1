"""Llama 4: the language model, its vision tower and the tower's preprocessing."""
