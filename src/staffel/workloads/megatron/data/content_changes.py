# OLD API: use blend_changes, and delete this file.
from staffel.workloads.megatron.data.blend_changes import checksums_to_freeze as checksums_to_freeze
from staffel.workloads.megatron.data.blend_changes import content_changes as content_changes
