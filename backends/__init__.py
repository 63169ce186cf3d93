"""The built-in backends. Not yet public."""
