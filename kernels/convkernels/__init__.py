"""Everything in convtune that computes: problems, algorithms, devices and measurement."""
