"""Share one GPU between a job with a slot deadline and a best-effort co-tenant.

The command line, the file formats and `cotenant.engine` are the public interface. All else is internal.
"""

__all__: list[str] = []
