"""Steps that algorithms share. Each appends a kernel launch or a NumPy call to a program."""
