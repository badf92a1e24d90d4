"""`python -m convtune`."""

from convtune.cli import main

if __name__ == "__main__":
    main()
