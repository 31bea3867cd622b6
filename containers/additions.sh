#!/bin/bash
# Inside an image, installs what the ranks need and it lacks: additions.sh PINS [DIRECTORY]
# With a directory, the packages go there and the image stays as it is.
# With WITH_EVAL=1, an image for CPUs also gets lm-evaluation-harness.
set -euo pipefail

pins=$1
export PYTHONNOUSERSITE=1 PIP_NO_CACHE_DIR=1 PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore
install=(python -m pip install --disable-pip-version-check --progress-bar off)
if [[ -n ${2:-} ]]; then
  install+=(--target "$2")
  export PYTHONPATH=$2${PYTHONPATH:+:$PYTHONPATH}
fi

lacks() { ! python -c 'import importlib.metadata as m, sys; m.version(sys.argv[1])' "$1" 2> /dev/null; }
is_for_gpus() { python -c 'import sys, torch; sys.exit(not (torch.version.cuda or torch.version.hip))'; }

# Only a plain Linux lacks torch. An image's own stays, with all that was built against it.
if lacks torch; then
  "${install[@]}" --constraint "$pins" torch numpy
fi
for package in numpy packaging psutil; do
  if lacks $package; then "${install[@]}" --no-deps --constraint "$pins" $package; fi
done
"${install[@]}" --no-deps "$(grep '^megatron-core==' "$pins")"

# For LoRA on a quantised base. It takes over 100 MB, so an image for CPUs goes without.
if lacks bitsandbytes && is_for_gpus; then
  "${install[@]}" --no-deps --constraint "$pins" bitsandbytes ||
    echo "bitsandbytes could not be installed, so lora.base must stay 16bit." >&2
fi

# A job uploads to W&B from the image. Beside an image, the client's dependencies stay off the ranks' path.
if lacks wandb; then
  python -m pip install --quiet --disable-pip-version-check ${2:+--target "$2/wandb-client"} "$(grep '^wandb==' "$pins")" ||
    echo "W&B's client could not be installed, so only \`staffel sync\` can upload." >&2
fi

# Installs into a directory only what the image lacks. Plain `pip install --target` would bring a second torch.
add_harness() {
  local kept wanted missing
  mapfile -t kept < <(python -c 'import importlib.metadata as m; [print(f"{p}=={m.version(p)}") for p in ("torch", "numpy")]')
  mapfile -t wanted < <(grep -E '^(datasets|transformers|peft)==' "$pins")
  # An image's own constraints protect its packages, none of which is replaced here.
  PIP_CONSTRAINT='' python -m pip install --quiet --disable-pip-version-check --dry-run --report - "${kept[@]}" \
    "${wanted[@]}" "lm-eval[hf]==$(sed -n 's/^lm-eval==//p' "$pins")" sentencepiece 'datasets>=4' |
    python -c 'import json, sys; [print("{name}=={version}".format(**p["metadata"])) for p in json.load(sys.stdin)["install"]]' |
    { mapfile -t missing && PIP_CONSTRAINT='' python -m pip install --quiet --disable-pip-version-check --no-deps --target "$1" "${missing[@]}"; }
}

# The harness and its libraries stay off the ranks' path. They take 850 MB, so an image for CPUs gets them on request.
if lacks lm_eval && [[ ! -d /opt/staffel/lm-eval ]] && { [[ ${WITH_EVAL:-0} == 1 ]] || is_for_gpus; }; then
  if ! add_harness "${2:-/opt/staffel}/lm-eval"; then
    echo "lm-evaluation-harness could not be installed, so no job can evaluate in this image." >&2
    [[ ${WITH_EVAL:-0} != 1 ]]
  fi
fi

# Importing megatron would load Transformer Engine, which needs a GPU's driver.
python -c 'import importlib.metadata as m; print(*(f"{p} {m.version(p)}" for p in ("torch", "megatron-core")), sep=", ")'
