"""Rebuilds a hidden model's reply from an allow-list, one file a dialect. No I/O.

A reply is decoded into structs that have only the fields worth keeping, and a new one is written from those.
So a field, block or event that a provider adds tomorrow is dropped by default.
"""
