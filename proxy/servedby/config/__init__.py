"""The configuration: its ``schema``, and the ``values`` that people type.

``loading`` reads the YAML ``document``, applies its defaults and checks it, ``failover`` included.
"""
