"""Verification, timing, and the search that combines them."""
