"""Training an Eagle3 draft on the answers of its own target."""
