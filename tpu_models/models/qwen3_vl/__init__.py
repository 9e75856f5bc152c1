"""Qwen3-VL: the language model, its vision tower and the tower's preprocessing."""
