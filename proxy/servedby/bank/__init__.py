"""Reference data: where it comes from, its file formats, its cache, and the names of its models.

A bank travels in one line::

    site | local  ->  compressed files  ->  snapshot  ->  fit  ->  Bank
                       + enrolled

Files stay compressed in the serving process. A snapshot is all that a bank is made from, and its digest
names the bank. A child process turns it into a fit, which is small and is cached. ``loader`` walks that
line once, for a command; ``keeper`` repeats it for as long as the proxy runs.

May import ``fingerprint``, ``config`` and the base modules.
"""
