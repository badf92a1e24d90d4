"""The routes of the dashboard, one module for each part of its navigation."""
