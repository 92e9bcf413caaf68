"""One adapter per system under test, and the worker process that times it.

This package also runs in the peers' own environments, so it uses only Python 3.9 syntax and,
apart from SPANN's own adapter, imports nothing from the rest of the project.

An adapter has `build_index(job)` and `sweep_settings(job)`. If its system searches only one dtype,
`QUERY_DTYPE` names it, so that converting the queries is not timed.
"""
