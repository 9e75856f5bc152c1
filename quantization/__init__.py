"""Quantization recipes, published quantized formats and matmuls on both. Knows no model."""
