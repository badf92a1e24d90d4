"""Algorithm families. contract.py says what one is, registry.py lists them."""
