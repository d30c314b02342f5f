"""/v1/responses, over the chat path."""
