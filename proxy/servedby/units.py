"""Lengths of time in seconds, and the size of a token."""

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR

BYTES_A_TOKEN = 4  # Typical of prose. It gives an estimate where the text can't be counted.
