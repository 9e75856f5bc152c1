"""Losses, adapters, packing, post-training and the training of drafts."""
