"""An auditing reverse proxy that tells you which model really serves an LLM endpoint.

The supported interfaces are the command line, the configuration file, the admin routes and the metrics.
The only public Python name is ``__version__``; every module below this one is internal.
"""

__all__ = ["__version__"]
__version__ = "0.3.0"
