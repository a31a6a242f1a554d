"""The detectors that decide when a fault in replies is frequent enough for an alarm."""
