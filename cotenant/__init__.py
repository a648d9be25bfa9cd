"""Share one GPU between a job with a slot deadline and a best-effort co-tenant.

The command line and the file formats are the public interface. Every module is internal.
"""

__all__: list[str] = []
