"""The earlier home of `spread_sample`."""

from detlab.data.dataset import spread_sample

__all__ = ["spread_sample"]
