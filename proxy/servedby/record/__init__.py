"""The record over a period: each target's shares of time and its incidents. `audit.record` writes it."""
