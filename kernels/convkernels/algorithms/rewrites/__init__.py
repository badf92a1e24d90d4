"""Algorithms made of other algorithms."""
