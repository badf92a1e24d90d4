"""The HTTP front end."""

from convtune.api.app import create_app

__all__ = ["create_app"]
