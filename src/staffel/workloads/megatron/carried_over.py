# OLD API: use step_checks, and delete this file.
from staffel.workloads.megatron.step_checks import inherit as inherit
