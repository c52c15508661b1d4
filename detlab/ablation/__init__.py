"""Studies: arms × seeds, compared in pairs."""
