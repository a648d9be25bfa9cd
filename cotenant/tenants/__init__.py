"""The co-tenant's process, and the built-in programs that it can run."""
