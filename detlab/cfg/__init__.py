"""Typed settings, their loader, and the shipped YAML files."""
