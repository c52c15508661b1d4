"""From a model YAML and a choice of activations to a detector, and its weight files."""
