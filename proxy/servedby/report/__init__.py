"""What `servedby report` says of a period.

``period`` gives each target's shares of time and sets upstreams side by side. ``statement`` gives the tokens
and their cost. ``recorder`` saves the ledger's counts for both, and ``sentences`` puts them into words.
"""
