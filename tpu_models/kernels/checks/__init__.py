"""Running each kernel on this machine: against NumPy, and against the clock."""
