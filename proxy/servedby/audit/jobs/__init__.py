"""The kinds of probing. Each is one file here, and one row in ``table``."""
