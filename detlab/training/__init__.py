"""The loss, the optimisers, the step and the loop around it."""
