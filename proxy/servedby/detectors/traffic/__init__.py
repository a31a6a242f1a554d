"""The detectors that judge apps' traffic and its follow-ups, and the tests that they share."""
