"""Bytes on sockets: with ``http.client``, the code that uses aiohttp below its documented interface.

aiohttp parses HTTP, pools connections, and speaks TLS and CONNECT for us. Its ``ClientSession`` and
``StreamResponse`` are made for programs that write messages of their own: they add headers, drop bytes that
are not UTF-8, send some requests twice, and can take a reset for a clean end. So a forwarded message is
written straight to the transport. Each use of an internal is pinned by a test over real sockets.

Of ``traffic``, this package may import only ``body``, ``heads``, ``outcomes`` and ``faults``.
"""
