"""Training: the plan, the loop, its step, the optimizers, the schedule, checkpoints and loggers."""
