"""The admin port: metrics, health, the JSON API and the status page.

``documents`` and ``queries`` decide what is shown; the API and the page both present exactly that.
Handlers reach the running proxy through the ``Proxy`` protocol, which ``app.py`` implements. Only ``app.py``
and the command line import this package.
"""
