"""Seeded rollouts of policies whose actions lie in [0, 1]^k. They need the `control` extra."""

from ebmlab.control.actions import ActionRange
from ebmlab.control.rollouts import Rollouts, rollout
from ebmlab.control.tasks import Door, Reacher, Task

__all__ = ["ActionRange", "Door", "Reacher", "Rollouts", "Task", "rollout"]
