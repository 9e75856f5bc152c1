"""Embeddings and classification."""
