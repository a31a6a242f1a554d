"""The kinds of probe, one file each."""
