# OLD API: use staffel.convert.lora_adapters, and delete this file.
from staffel.convert.lora_adapters import quantise_and_widen as quantise_and_widen
