"""Reference data: where it comes from, its file formats, its cache, and the names of its models.

``loader`` makes a ``bank`` in these steps, and ``keeper`` repeats them for as long as the proxy runs:

1. It reads the compressed files (``file``) from a ``site``, from the ``cache`` or from a local path.
2. With the ``enrolled`` batches they form a ``snapshot``, whose digest names the bank.
3. A child process (``worker``) makes the ``fit``, which is small and is cached. It holds the scorer and the
   ``catalogue`` of models, whose ``names`` can be looked up.

``reference`` reads the published format of answers.
"""
