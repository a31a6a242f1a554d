"""Blind tests: a virtual model that hides one of the targets, and the ratings that people give it.

``front`` sees each request before forwarding, and takes the blind ones. ``model_list`` adds the model
to an upstream's list. For a model call, ``request`` reads the request, ``sessions`` says which target is
hidden behind it, and ``relay`` asks that target and rebuilds its reply through one of the ``masks``.
``budget`` caps and counts what those calls spend.
``ratings`` turns stored scores into the ``documents`` that the API, the command and the page show.

This package may import the data plane, the audit plane and the store. None of them knows of it, and
``app.py`` imports it only when the configuration has a ``blind`` section.
"""
