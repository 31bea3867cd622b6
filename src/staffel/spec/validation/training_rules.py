# OLD API: use staffel.models.training_rules
import importlib

validate = importlib.import_module("staffel.models.training_rules").validate
