"""Two-way rules between checkpoints and models, and lazy readers and writers of checkpoints.

Importing the package itself loads no NumPy, which keeps `tpu-models --help` quick.
"""

from weight_mapping.rules import Ignore, Keep, Rule

__all__ = ["Ignore", "Keep", "Rule"]
