"""The OpenAI-compatible server. Only the `serve` command is public."""
