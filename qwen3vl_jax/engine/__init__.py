"""The one engine behind every command: a scheduler on the host, and jitted steps over a paged cache on the devices."""
