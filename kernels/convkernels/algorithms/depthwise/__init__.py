"""Depthwise convolutions: every group has one channel on at least one side."""
