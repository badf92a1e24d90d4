"""A plugin that warns as it loads, as libraries do."""

import warnings

warnings.warn("this plugin is old", stacklevel=1)
