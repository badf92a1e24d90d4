"""`convtune bench`: tuned winners beside PyTorch."""
