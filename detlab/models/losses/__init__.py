"""The loss of each kind of head. Every loss has fixed shapes, and reads nothing back to the host."""
