# OLD API: use staffel.convert.checkpoint.torch_dist, and delete this file.
from staffel.convert.checkpoint.torch_dist import MASTER as MASTER
from staffel.convert.checkpoint.torch_dist import OptimizerState as OptimizerState
from staffel.convert.checkpoint.torch_dist import ReshardableState as ReshardableState
from staffel.convert.checkpoint.torch_dist import state_key as state_key
