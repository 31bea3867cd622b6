#!/bin/bash
# Starts a rank, inside the container if there is one:
#   rank.sh [--variables-on-stdin] SUBMISSION [--on-ranks R,R... PROFILER... --] COMMAND...
set -eu

if [[ $1 == --variables-on-stdin ]]; then
  shift
  is_in_container=1
  while IFS= read -r -d '' staffel_entry; do
    if [[ $staffel_entry == *=* ]]; then export "${staffel_entry?}"; else unset "$staffel_entry"; fi
  done
fi

IFS=, read -ra gpus <<< "${STAFFEL_GPUS:-}"
IFS=, read -ra nics <<< "${STAFFEL_NICS:-}"
export STAFFEL_GPU=${gpus[LOCAL_RANK]:-}
if [[ -n ${nics[LOCAL_RANK]:-} ]]; then
  export UCX_NET_DEVICES=${UCX_NET_DEVICES:-${nics[LOCAL_RANK]}:1}
fi

# A container may not see the node's TMPDIR, and torch writes there as it is imported.
[[ -d ${TMPDIR:-/tmp} && -w ${TMPDIR:-/tmp} ]] || export TMPDIR=/tmp
driver=/.singularity.d/libs
if [[ -e $driver/libcuda.so.1 ]]; then
  # Triton looks for the driver in the image's linker cache, which does not know where `apptainer --nv` put it.
  export TRITON_LIBCUDA_PATH=${TRITON_LIBCUDA_PATH:-$driver}
  [[ ${LD_LIBRARY_PATH:-} == *$driver* ]] || export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$driver
fi

# Compilers' caches would race in a shared home, or fill it.
cache=${TMPDIR:-/tmp}/staffel-$UID
# They hold code, which a shared run's umask must not open.
(umask 077 && mkdir -p "$cache") || true
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$cache/triton} TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$cache/inductor}
export CUDA_CACHE_PATH=${CUDA_CACHE_PATH:-$cache/cuda} XDG_CACHE_HOME=${XDG_CACHE_HOME:-$cache/other}
if [[ -n ${is_in_container:-} ]]; then
  mkdir -p "$cache/home"
  export HOME=$cache/home
fi

export PYTHONPATH=$1/code${STAFFEL_PACKAGES:+:$STAFFEL_PACKAGES}${PYTHONPATH:+:$PYTHONPATH}
shift

chosen=, profiler=()
if [[ $1 == --on-ranks ]]; then
  chosen=,$2,
  shift 2
  while [[ $1 != -- ]]; do profiler+=("$1") && shift; done
  shift
fi

# A driver that is older than the image's CUDA needs NVIDIA's forward-compatibility libraries. $1 is the ranks' Python.
if [[ -n $STAFFEL_GPU && -d /usr/local/cuda/compat ]]; then
  compat=$("$1" -B -S -m staffel.cluster.container.forward_compat) || compat=
  [[ ! -d $compat ]] || export LD_LIBRARY_PATH=$compat${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi

if [[ $chosen == *,$RANK,* && $STAFFEL_TASK == train ]]; then
  if ! command -v "${profiler[0]}" > /dev/null; then
    echo "${profiler[0]}: command not found. Name it in profile.nsys, or use profile.tool=torch." >&2
    exit 127
  fi
  # The profiler's report holds the whole environment, secrets included, so it is private. The rank keeps its umask.
  # shellcheck disable=SC2016
  set -- "${profiler[@]}" bash -c 'umask "$0" && exec "$@"' "$(umask)" "$@"
  umask 077
fi
exec "$@"
