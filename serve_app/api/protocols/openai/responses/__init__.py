"""/v1/responses, with no stored state, over the chat path."""
