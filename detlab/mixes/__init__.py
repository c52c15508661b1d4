"""The search for the mix of activations that suits a target (ActNAS, Sah et al., arXiv 2410.10887)."""
