"""The detection heads, a module for each kind."""
