# OLD API: use staffel.plan.estimate.hardware, and delete this file.
from staffel.plan.estimate.hardware import FittedConstants as FittedConstants
from staffel.plan.estimate.hardware import Gpu as Gpu
from staffel.plan.estimate.hardware import catalogue as catalogue
from staffel.plan.estimate.hardware import find_gpu as find_gpu
from staffel.plan.estimate.hardware import matching_gpus as matching_gpus
