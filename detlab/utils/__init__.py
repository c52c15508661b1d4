"""Boxes, devices, seeding, files, messages and errors."""
