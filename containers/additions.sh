#!/bin/bash
# Inside an image, installs what the ranks need and it lacks: additions.sh PINS [DIRECTORY]
# With a directory, the packages go there and the image stays as it is.
set -euo pipefail

pins=$1
export PYTHONNOUSERSITE=1 PIP_NO_CACHE_DIR=1 PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore
install=(python -m pip install --disable-pip-version-check --progress-bar off)
if [[ -n ${2:-} ]]; then
  install+=(--target "$2")
  export PYTHONPATH=$2${PYTHONPATH:+:$PYTHONPATH}
fi

lacks() { ! python -c 'import importlib.metadata as m, sys; m.version(sys.argv[1])' "$1" 2> /dev/null; }

# Only a plain Linux lacks torch. An image's own stays, with all that was built against it.
if lacks torch; then
  "${install[@]}" --constraint "$pins" torch numpy
fi
for package in numpy packaging psutil; do
  if lacks $package; then "${install[@]}" --no-deps --constraint "$pins" $package; fi
done
"${install[@]}" --no-deps "$(grep '^megatron-core==' "$pins")"

# For LoRA on a quantised base. It takes over 100 MB, so an image for CPUs goes without.
if lacks bitsandbytes && python -c 'import sys, torch; sys.exit(not (torch.version.cuda or torch.version.hip))'; then
  "${install[@]}" --no-deps --constraint "$pins" bitsandbytes ||
    echo "bitsandbytes could not be installed, so lora.base must stay 16bit." >&2
fi

# A job uploads to W&B from the image. Beside an image, the client's dependencies stay off the ranks' path.
if lacks wandb; then
  python -m pip install --quiet --disable-pip-version-check ${2:+--target "$2/wandb-client"} "$(grep '^wandb==' "$pins")" ||
    echo "W&B's client could not be installed, so only \`staffel sync\` can upload." >&2
fi

# Importing megatron would load Transformer Engine, which needs a GPU's driver.
python -c 'import importlib.metadata as m; print(*(f"{p} {m.version(p)}" for p in ("torch", "megatron-core")), sep=", ")'
