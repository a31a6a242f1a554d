"""The configuration: its `schema`, its `loading` from YAML, and the `values` that people type."""
