"""The public functions: options in, typed results out."""
