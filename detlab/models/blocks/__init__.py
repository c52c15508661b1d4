"""The blocks that model files are made of, a module for each kind."""
