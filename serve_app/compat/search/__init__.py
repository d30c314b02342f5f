"""Web search: the service's client, and chat replies that draw on it."""
