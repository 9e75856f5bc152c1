"""Losses, adapters, packing and the training of drafts."""
