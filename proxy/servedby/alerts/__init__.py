"""Which alerts stand, and their delivery."""
