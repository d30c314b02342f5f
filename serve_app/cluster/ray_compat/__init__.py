"""Every use of Ray's private API. No other package may import one."""
