"""OpenAI's batch files: a file of requests in, and a file of answers out."""
