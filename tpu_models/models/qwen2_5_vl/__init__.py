"""Qwen2.5-VL: the language model, its vision tower and the tower's preprocessing."""
