"""The detectors that ask whether apps get the tokens that they are billed for."""
