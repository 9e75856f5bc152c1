"""Thinking and tool calls, in each family's own markup: read from answers, enforced, and shown in prompts."""
