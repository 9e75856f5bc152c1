"""Text and media in, text out."""
