"""Tables, migrations and queries, on SQLite or PostgreSQL.

``Database`` runs a function in one transaction, off the event loop. The other modules are such functions:
each takes a connection first, so that a caller can join several into one transaction. Documents are stored
as JSON text whose shape belongs to the caller. The store imports the configuration and nothing above it.
"""
