"""Two-way rules between checkpoints and models, and lazy readers and writers of checkpoints."""

from weight_mapping.planning import Plan, plan, plan_export
from weight_mapping.rules import Ignore, Keep, Rule

__all__ = ["Ignore", "Keep", "Plan", "Rule", "plan", "plan_export"]
