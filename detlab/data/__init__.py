"""From annotation files and images to augmented batches."""
