"""OLD API: use staffel.run.registry."""

from staffel.run import registry

# OLD API: use registry.find_run, registry.refuse_if_purged and registry.purge_error
find_run, refuse_remains, refusal_of_remains = registry.find_run, registry.refuse_if_purged, registry.purge_error
