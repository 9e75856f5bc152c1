"""The bodies and replies of OpenAI's routes."""
