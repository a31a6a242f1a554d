"""Moves bytes between sockets, with aiohttp's protocols and parsers.

aiohttp parses HTTP, pools connections, and speaks TLS and CONNECT for us. Its ``ClientSession`` and
``StreamResponse`` are made for programs that write messages of their own: they add headers, drop bytes that
are not UTF-8, send some requests twice, and can take a reset for a clean end. So a forwarded message is
written straight to the transport. The private names that this needs are all in ``http.internals``.
"""
