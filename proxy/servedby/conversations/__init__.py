"""Follows conversations from one exchange to the next, and counts their tokens. No text is kept."""
