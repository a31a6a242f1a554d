"""The data plane beside nginx and the barest aiohttp proxy: ``python -m benchmarks.forwarding``.

``upstream`` and ``bare`` are processes of their own, ``processes`` starts them, and ``loads`` measures.
``agents`` can also be run alone. It plays the tool loop that ``conversation`` writes.
"""
