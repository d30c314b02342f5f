"""Alembic runs this, with the connection that `connection.py` has locked."""

from alembic import context

from serve_app.database.tables import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
