"""Turns a sample of a target's exchanges into windows of numbers, for the detectors."""
