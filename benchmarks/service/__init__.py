"""The front end's speed, each figure a ratio within one run: `python -m benchmarks.service`."""
