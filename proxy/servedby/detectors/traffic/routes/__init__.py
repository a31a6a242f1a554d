"""The ``other_route`` detector, and its three signs: ``jumps``, ``contrasts`` and ``shapes``."""
