"""Sending probes and reading their replies."""
