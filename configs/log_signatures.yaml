# What messages in a job's logs mean. The meanings are model-labelled. Of two entries that match a line, the first counts.
#
# match   Regular expressions. Each starts with at least four plain characters, by which lines are sifted, and has
#         no `|` outside parentheses. The groups `hosts`, `tasks`, `ranks` and `peer` (an address) say whom a line is about.
# means   [cause, whether a restart helps, role of the node that the line is from or about]
#           culprit  known to be faulty       suspect  where it began         victim  only lost a peer
#           names    names another node       neither  no node is to blame
# kind    How much the line tells, from most to least:
#           cause     (the default) a root cause
#           death     a process died of a signal; `abort` if it raised the signal itself
#           traceback an exception whose meaning is known. Its pattern starts with the exception's name.
#           stall     a rank waited in vain, which the job's later end does not explain
#           end       Slurm ended the job, which explains all that follows
#           echo      follows from something else; `teardown` if deaths after it are Slurm's doing
#           warning   can be survived: counts only to explain victims' lines, or as a log's last word
#           notice    the same, but normal unless the job's other hosts differ
#           error     like a reason, but a failure if the log ends with it. Its pattern must match the line's first word.
#           reason    no failure by itself, but quoted beside one of the entries that `explains` lists
#           finish    the trainer reached its end, so it survived what came before
#         Among stalls, ends, echoes and reasons, the earlier entry is the more telling.
# raised_in
#         Python functions. An exception from one of them has this meaning, unless its message matches another entry.
# alone, everywhere
#         What changes if one of several hosts reports it, or most do. Nobody is blamed for what most hosts report.
# says    What happened and, where a person must act, what to change.
# source  The program that prints it, or where it was quoted. A version marks a wording that later releases have changed.

# GPUs that are known to be faulty
- name: xid-memory
  match: ['Xid \([^)]{1,30}\): (48|64|94|95|140)\b']
  means: [hardware, "yes", culprit]
  says: A GPU's memory has errors that could not be corrected. Leave the node out and report it.
  source: NVIDIA open-gpu-kernel-modules, kernel_rc.c and nverror.h
- name: xid-bus
  match: ['Xid \([^)]{1,30}\): 79\b', 'fallen off the bus']
  means: [hardware, "yes", culprit]
  says: A GPU dropped off the PCIe bus. Leave the node out and report it.
  source: NVIDIA open-gpu-kernel-modules, kernel_rc.c, nverror.h and osinit.c
- name: xid-firmware
  match: ['Xid \([^)]{1,30}\): (62|119|120|143)\b']
  means: [hardware, "yes", culprit]
  says: A GPU's firmware stopped working, and the GPU needs a reset. Leave the node out and report it.
  source: NVIDIA open-gpu-kernel-modules, kernel_rc.c and nverror.h
- name: xid-nvlink
  match: ['Xid \([^)]{1,30}\): 74\b', 'SXid \([^)]{1,30}\): \d+, Fatal']
  means: [hardware, "yes", culprit]
  says: An NVLink or NVSwitch failed. Leave the node out and report it.
  source: NVIDIA open-gpu-kernel-modules, kernel_rc.c, nverror.h, common_nvswitch.h and intr_nvswitch.h
- name: xid-survivable
  match: ['Xid \([^)]{1,30}\): (63|92|109|14[4-9])\b']
  means: [hardware, "yes", suspect]
  kind: warning
  says: The driver reported trouble with a GPU's memory, links or scheduling that is not always fatal.
  source: NVIDIA open-gpu-kernel-modules, kernel_rc.c and nverror.h, and its bug reports for 109
- name: xid-application
  match: ['Xid \([^)]{1,30}\): (13|31|43)\b']
  means: [unknown, once, neither]
  kind: warning
  says: A GPU kernel faulted, which is far more often the program's doing than the GPU's.
  source: NVIDIA open-gpu-kernel-modules, kernel_rc.c and nverror.h
- name: gpu-ecc
  match: ['uncorrectable ECC error (encountered|detected)', 'cudaErrorECCUncorrectable', 'CUDA_ERROR_ECC_UNCORRECTABLE']
  means: [hardware, "yes", culprit]
  says: A GPU's memory has an error that could not be corrected. Leave the node out and report it.
  source: CUDA runtime, libcudart.so; NVIDIA open-gpu-kernel-modules, kern_gpu_tu102.c; torch, utils/hipify/cuda_to_hip_mappings.py
- name: gpu-lost
  match: ['Unable to determine the device handle for (GPU|gpu)', 'GPU is lost', 'GPU requires re(set|start)']
  means: [hardware, "yes", culprit]
  says: The driver has lost a GPU. Leave the node out and report it.
  source: nvidia-ml-py, pynvml.py; nvidia-smi, as quoted in bug reports (NVIDIA/open-gpu-kernel-modules) and public notes

# Slurm: nodes
- name: node-failure
  match: ['error: Node failure on (?P<hosts>[\w.,\[\]-]*[\w\]])']
  means: [hardware, "yes", names]
  says: Slurm lost a node of the job.
  source: Slurm, src/api/step_launch.c
- name: psslurm-node-failure
  match: ['terminated due to (failure of|failed) node (?P<hosts>[\w.-]*\w)']
  means: [hardware, "yes", names]
  says: A node died, and psslurm killed the whole job.
  source: ParaStation psmgmt, psslurmpscomm.c
- name: unkillable
  match: ['STEPD TERMINATED ON (?P<hosts>\S+) AT']
  means: [hardware, "yes", suspect]
  says: Slurm could not kill the processes on a node, often for stuck I/O. They may still write later.
  everywhere: {cause: storage, retry: "yes", says: Processes on most nodes could not be killed. A shared file system probably hangs.}
  source: Slurm, src/slurmd/slurmstepd/step_terminate_monitor.c
- name: cpu-binding
  match: ['CPU binding outside of job step allocation', 'Unable to satisfy cpu bind request']
  means: [config, "no", neither]
  says: The CPU masks name cores that the job does not have. Correct the site's pinning, ask for whole nodes, or unset an inherited SLURM_CPU_BIND.
  source: Slurm, src/plugins/task/affinity/dist_tasks.c and src/common/slurm_errno.c
- name: launch-on-node
  match: ['Task launch for \S+ failed on node (?P<hosts>[\w.-]+): (?!Invalid job cred|Job credential|Job/step already)']
  means: [hardware, "yes", suspect]
  says: Slurm could not start the tasks on a node.
  everywhere: {cause: network, retry: "yes", says: Slurm could not start the tasks on most nodes.}
  source: Slurm, src/api/step_launch.c and src/common/slurm_errno.c
- name: batch-script-lost
  match: ['execve\(\): \S{1,200}/job\d+/slurm_script: No such file']
  means: [hardware, once, suspect]
  says: slurmd could not run its own copy of the job's script, so the node's spool directory is broken. If other nodes fail too, check the script's `#!` line.
  source: Slurm, src/slurmd/slurmstepd/task.c and mgr.c
- name: prolog
  match: ['Prolog (hung|failure) on node (?P<hosts>[\w.-]*\w)', 'error: TaskProlog failed', 'error: .{0,80}Job prolog failed']
  means: [hardware, "yes", suspect]
  says: The site's prolog failed or hung on a node.
  source: Slurm, src/slurmd/common/slurmd_common.c, src/slurmd/slurmstepd/task.c and src/common/slurm_errno.c

# Slurm: the end of a job or step
- name: job-node-failure
  match: ['CANCELLED AT [^*]{1,99} DUE TO NODE FAILURE']
  means: [hardware, "yes", victim]
  kind: end
  says: Slurm ended the job because one of its nodes failed. The host in the line only printed it.
  source: Slurm, src/slurmd/slurmstepd/req.c
- name: job-time-limit
  match: ['CANCELLED AT [^*]{1,99} DUE TO TIME LIMIT', 'CANCELLED DUE TO TIME LIMIT \*\*\*']
  means: [time-limit, "yes", neither]
  kind: end
  says: The job reached its time limit.
  source: Slurm, src/slurmd/slurmstepd/req.c; ParaStation psmgmt, psslurmproto.c
- name: job-preempted
  match: ['CANCELLED AT [^*]{1,99} DUE TO (PREEMPTION|JOB REQUEUE)', '\*\*\* PREEMPTION for (job|step) \d']
  means: [preempted, "yes", neither]
  kind: end
  says: Slurm took the nodes back, for another job or to requeue this one.
  source: Slurm, src/slurmd/slurmstepd/req.c; ParaStation psmgmt, psslurmproto.c
- name: job-cancelled
  match: ['\*\*\* JOB \S+ ON \S+ CANCELLED AT (?!.{1,99} DUE TO )']
  means: [cancelled, "no", neither]
  kind: end
  says: Somebody cancelled the job.
  source: Slurm, src/slurmd/slurmstepd/req.c

# Memory
- name: gpu-allocator
  match: ['CUDA out of memory', 'HIP out of memory', 'torch\.(cuda\.)?OutOfMemoryError: ']
  means: [memory, "no", neither]
  says: The model does not fit the GPU. Use a smaller micro-batch, recomputation, or more tensor or pipeline parallelism.
  source: torch, libc10_cuda.so and libtorch_python.so; bug reports (pytorch/pytorch) for HIP
- name: gpu-memory-outside-allocator
  match:
    - 'CUDA (driver |runtime )?[eE]rror: out of memory'
    - 'HIP error: out of memory'
    - 'Cuda failure (\d+ )?.out of memory'
    - 'Failed to CUDA (malloc|calloc)'
    - 'CUBLAS_STATUS_ALLOC_FAILED'
  means: [memory, once, suspect]
  says: A GPU had no memory left for CUDA or NCCL. Before the model is built that points to a faulty or occupied GPU; later, use a smaller micro-batch.
  source: CUDA runtime, libcudart.so; torch, libtorch_cuda.so; NCCL, src/include/alloc.h, checks.h and cudawrap.h; public notes for HIP
- name: host-oom-kill
  match:
    - 'Detected [1-9]\d* oom[-_]kill event'
    - 'srun: error: (?P<hosts>\S+): tasks? (?P<tasks>[\d,-]+): Out Of Memory'
    - 'Exceeded (job|step) memory limit(?!.{0,60}swapped out)'
    - 'exceeded (virtual )?memory limit \('
    - 'ut of memory: Kill(ed)? process'
  means: [memory, "no", neither]
  says: A process was killed for using too much of the node's main memory. Ask for more (--mem), or use fewer ranks or loader workers a node.
  source: Slurm, task_cgroup_memory.c (also 17.02 and 20.11), jobacct_gather.c and src/srun/launch.c; Linux, as quoted in public logs
- name: locked-memory
  match: ['ibv_(reg_\w+|create_cq|create_qp) failed with error Cannot allocate memory']
  means: [config, "no", neither]
  says: The limit on locked memory is too low for InfiniBand. Set `ulimit -l unlimited` in the job, and keep the login node's limit out with --propagate=NONE.
  source: NCCL, src/misc/ibvwrap.cc
- name: host-allocation
  match: ['DefaultCPUAllocator: (can.t allocate|not enough) memory', 'std::bad_alloc', '\[Errno 12\] ', 'MemoryError(: Unable to allocate|$)']
  means: [memory, "no", neither]
  says: A request for main memory was refused. Ask for more (--mem), and check `ulimit -v`.
  source: torch, c10/core/impl/alloc_cpu.cpp; libstdc++; Python; numpy, _core/_exceptions.py
- name: too-many-processes
  match: ['Error: can.t start new thread', 'BlockingIOError: \[Errno 11\] Resource temporarily unavailable$', 'Thread creation failed: Resource temporarily unavailable']
  means: [memory, once, neither]
  says: The node refused another thread or process. Use fewer loader workers, set OMP_NUM_THREADS, and check `ulimit -u`.
  source: Python; libgomp
- name: loader-shared-memory
  match: ['DataLoader worker \(pid \d+\) is killed by signal: Bus error', 'Unexpected bus error encountered in worker']
  means: [memory, once, neither]
  says: A data loader worker had a bus error. Either /dev/shm is full, so use fewer workers, or a mapped data file was lost or cut short.
  source: torch, libtorch_python.so
- name: loader-killed
  match: ['DataLoader worker \(pid \d+\) is killed by signal: Killed']
  means: [memory, once, neither]
  says: A data loader worker was killed, most often for want of main memory. Use fewer workers, or ask for more memory.
  source: torch, libtorch_python.so
- name: shared-memory-full
  match: ['Error while creating shared memory segment', 'failed to extend /dev/shm/', 'unable to (write to file|allocate shared memory\(shm\) for file) </torch_']
  means: [memory, once, suspect]
  says: There is no room in /dev/shm. Earlier jobs may have left files there, or the container's is too small.
  source: NCCL, src/os/linux.cc; torch, libtorch_cpu.so

# GPUs under suspicion
- name: nvlink
  match: ['uncorrectable NVLink error', 'Invalid access of peer GPU memory over nvlink']
  means: [hardware, "yes", suspect]
  says: A transfer between GPUs failed. Try other nodes, and look for Xid lines in this one's kernel log.
  everywhere: {cause: network, retry: "yes", says: NVLink transfers failed on most hosts. That points to the fabric and not to one node.}
  source: CUDA runtime, libcudart.so
- name: gpu-unknown-error
  match: ['CUDA (driver )?error: unknown error', 'CUDA unknown error', 'Cuda failure (999 )?.unknown error', 'CUDA driver initialization failed']
  means: [hardware, "yes", suspect]
  says: CUDA failed and could not say why, which usually means a crashed GPU or driver.
  source: CUDA runtime, libcudart.so; torch, c10/cuda/CUDAFunctions.cpp and driver_api.h; NCCL, src/include/checks.h and cudawrap.h
- name: gpu-busy
  match: ['CUDA-capable devices?(\(s\) is/are| are) busy or unavailable']
  means: [hardware, "yes", suspect]
  says: A GPU is broken, or held by a leftover process.
  everywhere: {retry: "no", says: GPUs are busy on most hosts. Several ranks probably pick the same one; check how ranks map to GPUs.}
  source: CUDA runtime, libcudart.so; bug reports (pytorch/pytorch) for the older wording
- name: fabric-manager
  match: ['system not yet initialized', 'Failed to bind NVLink SHARP']
  means: [hardware, "yes", suspect]
  says: The node's NVSwitch fabric is not ready. Its fabric manager needs an administrator.
  source: CUDA runtime, libcudart.so; NCCL, src/transport/nvls.cc
- name: gpu-launch-failure
  match: ['unspecified launch failure', 'the launch timed out and was terminated', 'hardware stack error']
  means: [hardware, once, suspect]
  says: A GPU kernel died. If that happens on another node too, the kernel is at fault and not the GPU.
  source: CUDA runtime, libcudart.so
- name: driver-not-running
  match: ['NVIDIA-SMI has failed because', 'Driver/library version mismatch']
  means: [hardware, "yes", suspect]
  says: The node's GPU driver is not loaded, or was updated without a reboot.
  source: nvidia-smi, as quoted in bug reports (NVIDIA/nvidia-docker, NVIDIA/ubuntu-packaging-nvidia-driver)
- name: no-gpu
  match: ['No CUDA GPUs are available', 'No HIP GPUs are available', '-capable device is detected', 'Found no NVIDIA driver', 'only supported with GPUs, no GPUs found']
  means: [config, once, neither]
  says: The process sees no GPU. Ask Slurm for GPUs (--gres), and start a container with --nv or --rocm.
  alone: &missing-gpu {cause: hardware, retry: once, role: suspect, says: One host lacks a GPU that the others have.}
  source: CUDA runtime, libcudart.so; torch, c10/cuda/CUDAFunctions.cpp and libtorch_cuda.so; bug reports (ROCm/hip)
- name: device-ordinal
  match: ['invalid device ordinal']
  means: [config, "no", neither]
  says: A rank asked for a GPU that it cannot see. Drop --gpus-per-task and --gpu-bind, and start no more ranks on a node than it has GPUs.
  alone: *missing-gpu
  source: CUDA runtime, libcudart.so
- name: staffel-gpu-missing
  match: ['This rank needs GPU \d+, and sees']
  means: [hardware, "yes", suspect]
  says: A node shows fewer GPUs than the job asked for.
  source: Staffel, train/world.py
- name: amd-gpu-hang
  match: ['HW Exception by GPU node', 'amdgpu: GPU reset begin']
  means: [hardware, "yes", suspect]
  says: An AMD GPU hung or was reset.
  source: ROCR runtime, core/runtime/runtime.cpp; Linux, as quoted in bug reports (ROCm/legacy-rocm-build)

# GPU programs and their settings
- name: device-assert
  match: ['device-side assert triggered', 'Assertion `(srcIndex < srcSelectDimSize|t >= 0 && t < n_classes)', 'IndexError: index out of range in self']
  means: [config, "no", neither]
  says: A kernel's own check failed, most often on an index. Check that every token id is below the vocabulary size.
  source: CUDA runtime, libcudart.so; torch, libtorch_cpu.so; bug reports (huggingface/transformers) and public logs for the assertions
- name: driver-too-old
  match:
    - 'CUDA driver version is insufficient'
    - 'NVIDIA driver on your system is too old'
    - 'unsupported display driver / cuda driver combination'
    - 'forward compatibility was attempted on non supported HW'
    - 'PTX was compiled with an unsupported toolchain'
  means: [config, "no", neither]
  says: The node's driver does not support this build's CUDA version. Use a torch or an image built for an older CUDA.
  source: CUDA runtime, libcudart.so; torch, c10/cuda/CUDAFunctions.cpp
- name: wrong-gpu-build
  match: ['no kernel image is available', 'error: invalid device function', 'hipErrorNoBinaryForGpu', 'Torch not compiled with CUDA enabled']
  means: [config, "no", neither]
  says: torch or an extension was not built for this kind of GPU. Install or build one that is.
  source: CUDA runtime, libcudart.so; torch, torch/cuda/__init__.py; bug reports (pytorch/pytorch) for HIP
- name: bad-gpu-access
  match: ['an illegal (memory access|instruction) was encountered', 'error: misaligned address', 'Memory access fault by GPU node', 'HSA_STATUS_ERROR_(MEMORY|EXCEPTION|ILLEGAL)']
  means: [unknown, once, suspect]
  says: A GPU kernel touched memory that it must not. At the same step again it is a bug; on the same node again, the GPU.
  source: CUDA runtime, libcudart.so; ROCR runtime, core/runtime/runtime.cpp and hsa.cpp
- name: gpu-library
  match: ['CUBLAS_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|NOT_INITIALIZED)', 'CUDNN_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|NOT_INITIALIZED)']
  means: [unknown, once, suspect]
  says: cuBLAS or cuDNN failed, which hides an earlier fault or a full GPU. CUDA_LAUNCH_BLOCKING=1 shows the first one.
  source: torch, libtorch_cuda.so; bug reports (pytorch/pytorch and others) for cuDNN
- name: miopen-cache
  match: ['miopenStatusInternalError']
  means: [config, once, neither]
  says: MIOpen failed, usually over a cache that nodes share. Point MIOPEN_USER_DB_PATH at a node's own disk.
  source: Bug reports (ROCm/MIOpen)
- name: attention-backend
  match: ['No dot product attention backend is available', 'Error: No available kernel\. +Aborting execution']
  means: [config, "no", neither]
  says: No attention kernel supports these settings on this GPU. For Transformer Engine, NVTE_DEBUG=1 NVTE_DEBUG_LEVEL=2 shows why each was passed over.
  source: Transformer Engine, pytorch/attention/dot_product_attention/dot_product_attention.py; torch, libtorch_cpu.so
- name: kernel-unsupported
  match:
    - 'cuDNN Error: .{0,120}(No (valid )?(execution plans|engine configs)|not set\.|not supported)'
    - 'CUDNN_STATUS_(NOT_SUPPORTED|SUBLIBRARY_\w+)\.? (This error|For more|when)'
    - 'CUBLAS_STATUS_NOT_SUPPORTED when'
    - 'cuBLAS Error: the requested functionality is not supported'
    - 'Unable to find suitable cuBLAS (grouped )?GEMM algorithm'
    - 'cuDNN version incompatibility'
    - 'OutOfResources: out of resource'
  means: [config, "no", neither]
  says: cuDNN, cuBLAS or Triton has no kernel for these shapes on this GPU. Check that the libraries' versions fit each other.
  source: Transformer Engine, common/gemm/cublaslt_gemm.cu; torch; bug reports (NVIDIA/TransformerEngine, triton-lang/triton)
- name: extension-build
  match:
    - 'ninja: build stopped: subcommand failed'
    - 'Error: (Error building extension|Ninja is required to load|Failed to find C compiler|CUDA_HOME environment variable is not set)'
    - 'CUDAMismatchException: '
    - 'MissingCUDAException: '
  means: [config, "no", neither]
  says: An extension could not be compiled on the compute node. Load a compiler and the CUDA version that torch was built with, or build it beforehand.
  source: torch, utils/cpp_extension.py; ninja; Triton; DeepSpeed, op_builder/builder.py
- name: precision-unsupported
  match:
    - 'Error: .{0,80}(required for \w*FP[48] |FP8 execution requires|is not supported on \S+ architectures)'
    - 'Error: .{0,80}requires (a GPU with )?compute capability'
    - 'Error: FlashAttention only supports? '
  means: [config, "no", neither]
  says: This GPU, CUDA version or tensor shape does not support the precision or kernel that was asked for.
  source: Transformer Engine, pytorch/quantization.py and utils.py; bug reports (Dao-AILab/flash-attention)
- name: transformer-engine-install
  match:
    - 'Error: Transformer Engine package version mismatch'
    - 'Error: Found empty .transformer-engine. meta package'
    - 'Error: (Could not find shared object file for Transformer Engine|\S+ shared object not found)'
  means: [config, "no", neither]
  says: Transformer Engine is installed only in part, or cannot find CUDA's libraries. Install it again for this torch and CUDA.
  source: Transformer Engine, common/__init__.py

# NCCL, RCCL and gloo: settings
- name: shared-gpu
  match: ['Duplicate GPU detected', 'Multiple Ranks are using the same GPU']
  means: [config, "no", neither]
  says: Two ranks use the same GPU. Let each see all of its node's GPUs and pick one by local rank.
  source: NCCL, src/init.cc (also 2.27)
- name: nccl-interface
  match: ['no socket interface found', 'No usable listening interface found']
  means: [config, "no", neither]
  says: No network interface matches NCCL_SOCKET_IFNAME. Set it to one that the compute nodes have.
  alone: &missing-interface {cause: network, retry: once, role: suspect, says: One host lacks a network interface that the others have.}
  source: NCCL, src/bootstrap.cc
- name: gloo-interface
  match: ['Unable to find (address|interface) for']
  means: [config, "no", neither]
  says: Gloo cannot use its network interface. GLOO_SOCKET_IFNAME takes a whole name such as ib0, and no pattern.
  alone: *missing-interface
  source: gloo, transport/tcp/device.cc
- name: nccl-network-plugin
  match: ['Failed to initialize any NET plugin', 'Error: network \S+ not found']
  means: [config, "no", neither]
  says: NCCL cannot load the network that NCCL_NET asks for. Make its libraries visible to the job, or unset it.
  alone: *missing-interface
  source: NCCL, src/plugin/net.cc, and src/net.cc in 2.25
- name: nccl-mismatch
  match: ['Mismatched NCCL version detected', 'Bootstrap Root : (mismatch in|rank \d+ of \d+ ranks has already)']
  means: [config, "no", neither]
  says: The ranks disagree on NCCL's version or on who they are. Give all the same environment and each its own RANK.
  source: NCCL, src/init.cc and src/bootstrap.cc
- name: link-layers
  match: ['Try selecting NICs of only one', 'Attempted to connect incompatible devices']
  means: [config, "no", neither]
  says: NCCL mixed InfiniBand and Ethernet adapters. Name those of one kind in NCCL_IB_HCA.
  source: NCCL, src/transport/net_ib/connect.cc
- name: nccl-topology
  match: ['Could not find (NET with id|NIC for rank|net id) ', 'XML (Topology|Graph) has wrong version', 'XML Import Channel : dev \d+ not found', 'XML Parse( error)? : ']
  means: [config, "no", neither]
  says: NCCL's picture of the node does not fit its GPUs and network adapters. Check NCCL_IB_HCA, NCCL_TOPO_FILE, the network plugin and the devices that the container sees.
  alone: *missing-interface
  source: NCCL, src/graph (topo.h, search.cc, xml.cc)
- name: nccl-variable
  match: ['Invalid NCCL_COMM_ID', 'no device found (matching|after excluding) .{0,200}verify NCCL_']
  means: [config, "no", neither]
  says: One of NCCL's variables has a value that NCCL cannot use.
  alone: *missing-interface
  source: NCCL, src/bootstrap.cc
- name: collective-mismatch
  match: ['Detected mismatch between collectives on ranks', 'DDP expects same model across all ranks', 'Expected to have finished reduction in the prior iteration']
  means: [config, "no", neither]
  says: The ranks do not run the same collectives. Look for code or parameters that only some of them use.
  source: torch, libtorch_cpu.so
- name: rendezvous-variables
  match:
    - 'environment variable \w+ expected, but not set'
    - 'KeyError: .(SLURM_\w+|(LOCAL_)?RANK|WORLD_SIZE|MASTER_(ADDR|PORT)).$'
  means: [config, "no", neither]
  says: torch.distributed needs RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. Export them, or start with torchrun.
  source: torch, torch/distributed/rendezvous.py
- name: no-verbs
  match: ['Failed to open libibverbs', ' not open libibverbs\.so\.1']
  means: [config, "no", neither]
  kind: notice
  says: NCCL found no verbs library and fell back to TCP, which is slow but not fatal. Install rdma-core in the image.
  source: NCCL, src/misc/ibvsymbols.cc (also 2.27)
- name: low-memlock
  match: ['RLIMIT_MEMLOCK is \d+ bytes']
  means: [config, "no", neither]
  kind: notice
  says: The limit on locked memory is low for InfiniBand. Set `ulimit -l unlimited` in the job.
  source: rdma-core, libibverbs/init.c
- name: no-infiniband
  match: ['NET/IB ?: No device found']
  means: [network, "yes", suspect]
  kind: notice
  says: NCCL found no InfiniBand adapter on a node and fell back to TCP. That is normal only where there is none.
  everywhere: {cause: config, retry: "no", says: "NCCL fell back to TCP on most hosts. If they have InfiniBand, check NCCL_IB_HCA and the image's rdma-core."}
  source: NCCL, src/transport/net_ib/init.cc

# The network
- name: ib-fatal-event
  match: ['NET/IB ?: .{0,60}async fatal event', 'NET/IB ?: .{0,60}async event ?: (local catastrophic|local work queue catastrophic)']
  means: [network, "yes", suspect]
  says: An InfiniBand adapter reported a fatal error.
  everywhere: &fabric {says: Most hosts report InfiniBand errors at once. That points to the fabric and not to a node.}
  source: NCCL, src/transport/net_ib/common.cc, and net_ib.cc in 2.21; rdma-core, libibverbs/enum_strs.c
- name: ib-port-error
  match: ['NET/IB ?: .{0,60}async (error )?event ?: port error']
  means: [network, "yes", suspect]
  kind: warning
  says: An InfiniBand port went down.
  everywhere: *fabric
  source: NCCL, src/transport/net_ib/common.cc, and net_ib.cc in 2.21 and 2.27; rdma-core, libibverbs/enum_strs.c
- name: port-in-use
  match: ['server socket has failed to listen on any', 'EADDRINUSE', 'Error: (\[Errno 98\] )?Address already in use']
  means: [network, "yes", neither]
  says: The rendezvous port is taken, so use another. If that fails too, more than one process takes itself for rank 0.
  source: torch, libtorch_cpu.so; glibc, EADDRINUSE
- name: ib-completion
  match: ['Got completion from peer (?P<peer>[\w.:-]{1,80})\S{0,80} with (error|status)', 'NET/IB ?: Got (completion|CQE) with error']
  means: [network, "yes", names]
  kind: stall
  says: An InfiniBand transfer failed, because of the peer or the link to it. If it fails at every start, check the NCCL_IB settings.
  source: NCCL, src/transport/net_ib/p2p.cc, and net_ib.cc in 2.8 and 2.18
- name: ofi-completion
  match: ['NET/OFI .{0,80}completed with error']
  means: [network, "yes", victim]
  kind: stall
  says: A libfabric transfer (Slingshot or EFA) failed, because of the peer or the link to it.
  source: aws-ofi-nccl, src/nccl_ofi_rdma.cpp, and src/nccl_ofi_sendrecv.c in 1.9
- name: ofi-settings
  match: ['NET/OFI (Unable to register memory|Couldn.t (open|enable)) .{0,80}: Invalid argument']
  means: [config, "no", neither]
  kind: stall
  says: libfabric refuses what NCCL's network plugin asks of it. Check their versions and the FI_ variables.
  source: Bug reports (aws/aws-ofi-nccl)
- name: ofi-setup
  match: ['NET/OFI (Unable to register memory|Couldn.t (open|enable)) ']
  means: [network, once, neither]
  kind: stall
  says: NCCL could not set up libfabric (Slingshot or EFA). If that repeats, check the FI_ variables and `ulimit -l`.
  source: Bug reports (aws/aws-ofi-nccl)
- name: ib-queue-pair
  match: ['Call to ibv_modify_qp failed']
  means: [network, once, victim]
  kind: stall
  says: An InfiniBand connection could not be set up. If that repeats, check NCCL_IB_HCA and NCCL_IB_GID_INDEX.
  source: NCCL, src/misc/ibvwrap.cc

# Downloads
- name: download-refused
  match:
    - 'OSError: (You are trying to access a gated repo|\S+ is not a local folder|\S+ does not appear to have a file named)'
    - 'GatedRepoError: '
    - 'RepositoryNotFoundError: '
    - 'HFValidationError: '
  means: [config, "no", neither]
  kind: traceback
  says: The Hugging Face Hub has no such model or file, or refuses access to it. Check the name and the token.
  source: transformers, utils/hub.py; huggingface_hub, errors.py
- name: download-failed
  match:
    - 'OSError: We couldn.t connect to '
    - 'LocalEntryNotFoundError: '
    - 'OfflineModeIsEnabled: '
    - 'requests\.exceptions\.(ConnectionError|ConnectTimeout|ReadTimeout|ProxyError|SSLError): '
    - 'httpx\.(ConnectError|ConnectTimeout|ReadTimeout|ProxyError)\b'
    - 'urllib\.error\.URLError: '
    - 'ConnectionError: Couldn.t reach '
  means: [network, once, neither]
  kind: traceback
  says: The job could not reach a server. Compute nodes often have no internet, so download on a login node and set HF_HUB_OFFLINE=1.
  source: transformers, utils/hub.py; huggingface_hub, errors.py; requests; httpx; Python, urllib; datasets
- name: credentials
  match: ['UsageError: (api_key not configured|No API key configured)', 'NoCredentialsError: ']
  means: [config, "no", neither]
  kind: traceback
  says: The job has no key for a service that it uses. Log in on a login node, or switch the service off.
  source: wandb; botocore, exceptions.py
- name: service-failed
  match:
    - 'botocore\.exceptions\.(EndpointConnection|ConnectTimeout|ReadTimeout|ConnectionClosed|ResponseStreaming|SSL)Error'
    - 'HTTPError: (HTTP Error )?(429|5\d\d)\b'
    - 'CommError: Run initialization has timed out'
    - 'ChunkedEncodingError: '
  means: [network, "yes", neither]
  kind: traceback
  says: A server that the job uses failed, or did not answer in time.
  source: botocore, exceptions.py; requests; Python, urllib; wandb

# MPI
- name: mpi-plugin
  match:
    - 'Invalid MPI (type|plugin name)'
    - 'error: (MPI: )?[Cc]annot create (mpi )?context for mpi/'
    - 'can not load PMIx library'
    - 'OMPI was not built with SLURM'
  means: [config, "no", neither]
  says: Slurm and the program's MPI have no launch interface in common. Pick one from `srun --mpi=list`, or --mpi=none if the program needs no MPI.
  source: Slurm, src/srun/srun_job.c, src/interfaces/mpi.c and src/plugins/mpi/pmix; Open MPI's help texts, as quoted in sites' manuals
- name: mpi-slots
  match:
    - 'There are not enough slots available in the system'
    - 'mpirun has detected an attempt to run as root'
    - 'mpirun was unable to (find the specified executable|launch the specified application)'
    - 'No components were able to be opened in the (pml|btl) framework'
  means: [config, "no", neither]
  says: Open MPI refuses to start the program. Check mpirun's arguments and the MCA settings against the allocation.
  source: Open MPI's help texts
- name: mpi-start
  match: ['\*\*\* An error occurred in MPI_Init', 'It looks like (MPI_INIT|opal_init|orte_init) failed', 'Fatal error in P?MPI_Init', 'pmixp_stepd_init\(\) failed', 'PMIx_server_init failed']
  means: [config, once, neither]
  kind: stall  # Ranks also fail here because another rank has died.
  says: MPI did not start. Check that srun's --mpi fits the MPI that the program was built with.
  source: Open MPI, errhandler_predefined.c and help-mpi-runtime.txt; MPICH; Slurm, src/plugins/mpi/pmix
- name: mpi-daemon-lost
  match: ['ORTE (has lost communication with a remote daemon|was unable to reliably start)', 'PRTE has lost communication with a remote daemon', 'An ORTE daemon has unexpectedly failed', 'MPI processes are unable to reach each other']
  means: [network, "yes", neither]
  kind: stall
  says: MPI lost a node, or could not reach one.
  source: Open MPI's help texts

# Slurm: the controller, and requests that it refuses
- name: controller-silent
  match:
    - 'srun: error: Unable to confirm allocation for job \d+: (?!Invalid job id|Job/step already)'
    - 'srun: error: .{0,120}(Socket timed out on send/recv|Unable to contact slurm controller|Zero Bytes were transmitted)'
    - 'Unable to create step for job \d+: (Communication connection failure|Connection|Resource temporarily|Protocol auth)'
  means: [network, "yes", neither]
  says: Slurm's controller did not answer srun.
  source: Slurm, src/srun/allocate.c, src/srun/launch.c and src/common/slurm_errno.c
- name: controller-silent-to-others
  match: ['Socket timed out on send/recv operation', 'Unable to contact slurm controller']
  means: [network, "yes", neither]
  kind: warning
  says: Slurm's controller did not answer.
  source: Slurm, src/common/slurm_errno.c
- name: request-refused
  match:
    - 'Unable to create step for job \d+: (More processors|Requested node conf|Memory required|Invalid (generic|node|Trackable)|Node count|Task count)'
    - 'error: (Batch job submission failed|Unable to allocate resources): (Invalid|Requested|More|Node count|Memory|Job violates)'
    - 'srun: error: Only allocated \d+ nodes asked for'
  means: [config, "no", neither]
  says: Slurm refuses the request. Make its nodes, CPUs, GPUs and memory fit the allocation, the partition and the account.
  source: Slurm, src/srun (launch.c, allocate.c, srun_job.c), src/sbatch/sbatch.c and src/common/slurm_errno.c
- name: inherited-variables
  match: ['srun: fatal: SLURM_MEM_PER_CPU.{0,80}mutually exclusive', 'srun: fatal: cpus.per.task set by two different environment variables']
  means: [config, "no", neither]
  says: Variables from another job contradict this one's. Unset the SLURM_ variables before submitting from inside a job.
  source: Slurm, src/common/slurm_opt.c
- name: slurm-settings
  match: ['srun: error: s_p_parse_file: ', 'srun: fatal: (Unable to process configuration file|Could not establish a configuration source)', 'srun: (unrecognized|invalid) option (?!.--container-)']
  means: [config, "no", neither]
  says: srun cannot read Slurm's configuration, or does not know one of its options. Call it outside the container, with this site's options.
  source: Slurm, src/common/parse_config.c and read_config.c; glibc, getopt
- name: output-file
  match: ['error: Could not open std(out|err) file', 'IO setup failed: ']
  means: [storage, once, suspect]
  says: Slurm could not open the log file. Its directory must exist and be writable on every node.
  source: Slurm, src/slurmd/slurmstepd/io.c and mgr.c

# Storage
- name: quota
  match: ['Disk quota exceeded', '\[Errno 122\]']
  means: [storage, "no", neither]
  says: A quota of bytes or of files is used up, perhaps that of the home directory. Delete something, or keep fewer checkpoints.
  source: glibc, EDQUOT
- name: disk-full
  match: ['No space left on device', '\[Errno 28\]']
  means: [storage, "no", neither]
  says: A file system is full. Free some space, or write elsewhere.
  source: glibc, ENOSPC
- name: client-evicted
  match: ['Cannot send after transport endpoint shutdown', '\[Errno 108\]', 'This client was evicted by']
  means: [storage, "yes", suspect]
  says: The node lost its connection to the parallel file system. That usually mends within minutes.
  source: glibc, ESHUTDOWN; a public copy of Lustre's client source
- name: stale-handle
  match: ['Stale (NFS )?file handle', '\[Errno 116\]']
  means: [storage, "yes", suspect]
  says: An NFS or GPFS mount was lost, or a file was replaced while open.
  source: glibc, ESTALE; public logs for the older wording
- name: mount-gone
  match: ['Transport endpoint is not connected: .?/', 'cannot \w+ .{1,200}: Transport endpoint is not connected']
  means: [storage, "yes", suspect]
  says: A mount is gone, either of a shared file system or of the container's image.
  source: glibc, ENOTCONN; coreutils, ls
- name: io-error
  match: ['\[Errno (5|121)\] ', 'Remote I/O error', ': Input/output error']
  means: [storage, "yes", suspect]
  says: The file system failed to read or write.
  source: glibc, EIO and EREMOTEIO
- name: read-only
  match: ['Read-only file system']
  means: [storage, once, neither]
  says: The job wrote where compute nodes or the container may only read. Point outputs and caches at scratch storage.
  source: glibc, EROFS
- name: shared-kernel-cache
  match: ['\[Errno (2|16|17|39)\] .{1,300}(triton|torchinductor\w*)(/cache|_cache|/\w{2}/)']
  means: [storage, "yes", neither]
  says: Ranks got in each other's way in a compiler's cache. Point TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR at a node's own disk.
  source: Bug reports (triton-lang/triton, pytorch/pytorch)
- name: file-lock
  match: ['\[Errno 37\] No locks available', '\[Errno 2\] No such file or directory: .{1,400}\.lock.$', 'FileSystem does not appear to support flock']
  means: [storage, once, neither]
  says: File locks failed on a shared file system. Keep the cache on a node's own disk, or let one rank fill it first.
  source: glibc, ENOLCK; filelock, _unix.py
- name: checkpoint-write
  match: ['PytorchStreamWriter failed', 'unexpected pos \d+ vs \d+']
  means: [storage, once, neither]
  says: torch could not write a file, and does not say why. Check the quota and the free space.
  source: torch, libtorch_cpu.so
- name: checkpoint-read
  match: ['PytorchStreamReader failed', 'pickle data was truncated', 'UnpicklingError: invalid load key', 'Error while deserializing header']
  means: [storage, "no", neither]
  says: A checkpoint is damaged or only half written. Resume from the one before it.
  source: torch, libtorch_cpu.so; Python, pickle; safetensors
- name: token-file-unreadable
  match: ['AssertionError: (Index file doesn.t match expected format|bad header, cannot read)', 'ValueError: offset must be non-negative and no greater than buffer length']
  means: [config, "no", neither]
  kind: traceback
  says: A token file's index is of another format, or does not fit its .bin. Check the data's path, or tokenize it again.
  source: megatron-core, datasets/indexed_dataset.py; bug reports (EleutherAI/gpt-neox); numpy
- name: staffel-data-changed
  match: ['\.bin is gone, or has changed since the submit']
  means: [storage, "no", neither]
  says: A token file is not what it was when the run was submitted.
  source: Staffel, train/startup/startup_checks.py

# Containers
- name: loop-device
  match: ['FATAL: .{0,400}(failed to find loop device|image driver mount failure|squashfuse\w* (exited|failed))']
  means: [storage, "yes", suspect]
  says: The container's image could not be mounted on a node. A second try often works.
  source: Apptainer, internal/pkg/runtime/engine/apptainer/container_linux.go and internal/pkg/image/driver/imagedriver.go
- name: bind-path
  match: ['FATAL: .{0,400}(mount source|destination) .{1,200} doesn.t exist']
  means: [config, "no", neither]
  says: A path to bind is missing on the node or in the image. Create it, or leave it out of the binds.
  source: Apptainer, internal/pkg/runtime/engine/apptainer/container_linux.go
- name: image-unusable
  match: ['FATAL: .{0,400}(could not open image|image format not recognized|image.s architecture)']
  means: [config, "no", neither]
  says: The image is missing, damaged or for another processor. Check its path from a compute node, or build it again.
  source: Apptainer, internal/pkg/runtime/launch/launcher_linux.go, pkg/image/image.go and pkg/image/sif.go
- name: user-namespaces
  match: ['Failed to create user namespace']
  means: [config, "no", neither]
  says: The node allows no unprivileged containers. Use the site's own Apptainer, and ask for the right to run it.
  source: Apptainer, cmd/starter/c/starter.c
- name: container-gpu
  match: ['nvidia-container-cli: (initialization|detection|device) error']
  means: [hardware, once, suspect]
  says: The container's runtime could not use the node's GPUs or driver.
  source: libnvidia-container, as quoted in bug reports (NVIDIA/pyxis)
- name: image-download
  match: ['pyxis: +curl: \((6|7|18|28|35|52|56|92)\) ', 'pyxis: +\[ERROR\] URL \S+ returned error code: (429|5\d\d)']
  means: [network, once, neither]
  says: enroot could not download the image. Import it once with `enroot import`, and give --container-image that file.
  source: Pyxis, common.c; enroot, src/common.sh; curl
- name: pyxis-refusal
  match:
    - 'pyxis: +enroot-\w+: (failed to (execute|change directory|create user namespace)|invalid fstab entry)'
    - 'pyxis: +enroot-mount: failed to (mount|create \w+): .{1,400}: No such file'
    - 'pyxis: +\[ERROR\] (No such file|Invalid (image|argument)|Command not found|Unsupported|URL \S+ returned error code: 40[134])'
    - 'pyxis: (--container-|both --container-|error: a container with name|couldn.t chdir to)'
    - 'pyxis: +mkdir: cannot create directory .{1,300}: Permission denied'
    - 'nvidia-container-cli: requirement error'
    - 'srun: unrecognized option .--container-'
  means: [config, "no", neither]
  says: Pyxis cannot start the container as it was asked to. Check the image, the mounts and the working directory from a compute node.
  alone: {cause: storage, retry: once, role: suspect, says: The container starts on the other hosts. This one probably lacks a mount.}
  source: Pyxis, args.c, common.c and pyxis_slurmstepd.c; enroot, bin/enroot-switchroot.c, bin/enroot-mount.c and src/*.sh
- name: container-creation
  match:
    - 'FATAL: +container creation failed'
    - 'error: pyxis: (container start failed|couldn.t start container|failed to (import docker image|create container filesystem))'
  means: [unknown, once, suspect]
  says: The container did not start.
  source: Apptainer, internal/app/starter/master_linux.go; Pyxis, pyxis_slurmstepd.c

# Numerics
- name: not-finite
  match:
    - 'found (NaN|Inf) in local (grad norm|forward loss)'
    - 'Unexpected result (nan|-?inf)\b'
    - 'returned nan values in its'
  means: [numerics, once, suspect]
  says: A rank's loss or gradients are no longer finite. If other nodes fail at the same step, lower the learning rate or skip that data.
  source: megatron-core, rerun_state_machine.py and param_and_grad_buffer.py; Megatron-LM, pretrain_gpt.py; torch, libtorch_cpu.so
- name: not-finite-overall
  match:
    - 'Step \d+ has loss \S+ and gradient norm'
    - 'for gradients from `parameters` is non-finite'
    - 'Error: .{0,80}(?i:(loss|grad\w*|norm)\b.{0,30}\b(nan|inf|infinite|not finite|non-finite)\b)'
    - 'Error: .{0,80}(?i:\b(nan|inf|infinite|non-?finite)\b.{0,30}(loss|grad))'
    - 'Exception: .{0,80}(?i:loss\b.{0,30}\b(nan|inf)\b|\b(nan|inf)\b.{0,30}loss)'
    - 'Loss or gradient norm is not finite'
    - 'Loss is (?i:nan|-?inf)\b.{0,20}(stopping|diverged|exiting|aborting)'
    - 'Invalid loss, terminating training'
    - 'Model diverged with loss = NaN'
  means: [numerics, once, neither]
  says: The loss or the gradients are no longer finite. If that repeats at the same step, lower the learning rate or skip that data.
  source: Staffel, train/trainer.py; torch, nn/utils/clip_grad.py; torchtitan, trainer.py; Keras, TerminateOnNaN; public training scripts; TensorFlow, as quoted in bug reports
- name: loss-scale
  match: ['Current loss scale already at minimum', 'Minimum loss scale reached']
  means: [numerics, "no", neither]
  says: fp16 overflows even at the smallest loss scale. Use bf16, or a lower learning rate.
  source: DeepSpeed, runtime/fp16/loss_scaler.py; fairseq, optim/dynamic_loss_scaler.py

# The program and its environment
- name: shared-library
  match: ['error while loading shared libraries', 'Error: .{1,200}: (cannot open shared object file|undefined symbol)', 'version .(GLIBC|GLIBCXX|CXXABI)_[\d.]+. not found']
  means: [config, "no", neither]
  says: A shared library is missing or of the wrong version. Load the modules that the software was built with, and check LD_LIBRARY_PATH.
  source: glibc, the dynamic loader
- name: python-import
  match: ['ModuleNotFoundError: ', 'ImportError: ', 'python[\d.]*: (No module named|Error while finding module)']
  means: [config, "no", neither]
  says: Python cannot import a package. Install it in the environment or image that the job uses.
  source: Python, importlib and runpy
- name: program-missing
  match: ['execve\(\): ', 'executable file not found in \$PATH', 'python[\d.]*: can.t open file', ': bad interpreter: ', 'Exec format error', 'exec: \S+: not found']
  means: [config, "no", neither]
  says: The program cannot be run on the compute node. Check its path, and that it was built for that processor.
  source: Slurm, src/slurmd/slurmstepd/task.c; Apptainer, e2e/gpu/gpu.go; bash; Python; glibc, ENOEXEC
- name: arguments
  match: ['error: (unrecognized arguments|the following arguments are required|argument -\S+): ', 'hydra\.errors\.\w+: ', 'omegaconf\.errors\.\w+: ']
  means: [config, "no", neither]
  says: The program refuses its arguments.
  source: Python, argparse; Hydra; OmegaConf
- name: syntax
  match: ['SyntaxError: ', 'IndentationError: ', 'syntax error near unexpected token']
  means: [config, "no", neither]
  says: A script does not parse. Correct it, or use the version of Python that it was written for.
  source: Python; bash
- name: layout
  match:
    - 'Error: .{0,120}(is not divisible by|(must|should) be (a multiple of|divisible by))'
    - 'Check batch related parameters'
    - 'You set `(devices|num_nodes)=\d+` in Lightning'
    - 'Invalid parallel dims: '
  means: [config, "no", neither]
  says: The model or the batch does not divide over the ranks. Change the parallel layout, the batch or the number of tasks.
  source: megatron-core, parallel_state.py; DeepSpeed, runtime/config.py; Lightning, plugins/environments/slurm.py; torchtitan, distributed/parallel_dims.py
- name: checkpoint-mismatch
  match:
    - 'Error\(s\) in loading state_dict'
    - 'Global shape mismatch for'
    - 'Error: \w+ value from checkpoint \(.{0,80}\) is not equal'
    - 'Error: OptimizerParamScheduler: class input value'
    - 'Error: Missing key in checkpoint state_dict'
    - 'Error: Size mismatch between saved'
    - 'Error: loaded state dict (has a different number of|contains a) parameter group'
    - 'ZeRORuntimeException: The checkpoint being loaded used a DP world size'
  means: [config, "no", neither]
  says: The checkpoint is of another model. Use the settings that it was saved with.
  source: torch, nn/modules/module.py; megatron-core, dist_checkpointing/strategies/torch.py; megatron-core, optimizer_param_scheduler.py; Megatron-LM, training/checkpointing.py; torch, distributed/checkpoint and optim/optimizer.py; DeepSpeed
- name: weights-only
  match: ['UnpicklingError: Weights only load failed']
  means: [config, "no", neither]
  says: The checkpoint holds objects that torch does not load by default. If you trust it, allow them with torch.serialization.add_safe_globals.
  source: torch, serialization.py
- name: file-missing
  match: ['FileNotFoundError: ', 'PermissionError: \[Errno 13\]']
  means: [config, once, neither]
  says: A file is missing or may not be used. Check that compute nodes, and the container, see that path.
  source: Python, OSError
- name: open-files
  match: ['Too many open files']
  means: [config, "no", neither]
  says: The limit on open files is too low. Raise it with `ulimit -n`, or have the site raise the hard limit (`ulimit -Hn`).
  source: glibc, EMFILE
- name: settings-refused
  match: ['AssertionError: no samples left to consume']
  raised_in: [validate_args, parse_args, parse_args_into_dataclasses, __post_init__, core_transformer_config_from_args, initialize_model_parallel]
  means: [config, "no", neither]
  kind: traceback
  says: The trainer refuses its settings.
  source: Megatron-LM, training/arguments.py and training/datasets/data_samplers.py; megatron-core, parallel_state.py; transformers, hf_argparser.py
- name: program-mistake
  match:
    - 'TypeError: .{1,200}(got an unexpected keyword argument|missing \d+ required|takes .{1,30} positional argument|got multiple values for)'
    - 'AttributeError: (module \S+|type object \S+|(?!.NoneType)\S+ object) has no attribute'
    - 'NameError: name '
  means: [config, "no", neither]
  kind: traceback
  says: The program calls something that does not exist in that form. Correct it, or install the library versions that it was written for.
  source: Python
- name: tensor-mistake
  match:
    - 'RuntimeError: (mat1 and mat2 (shapes cannot|must have the same)|Expected all tensors to be on the same device|expected (scalar type|mat1 and mat2))'
    - 'RuntimeError: (element \d+ of tensors does not require grad|Expected to mark a variable ready only once|one of the variables needed for gradient)'
    - 'RuntimeError: \S+ not implemented for '
    - 'NotImplementedError(: |$)'
    - 'ValueError: Attempting to unscale FP16 gradients'
  means: [config, "no", neither]
  kind: traceback
  says: The model's code does not work with these settings. Check its shapes, precision and devices.
  source: torch, libtorch_cpu.so and amp/grad_scaler.py; Python
- name: requirement-broken
  match:
    - 'AssertionError: .{0,200}\b(must|should|requires?|(not|only) (supported|compatible)|[Uu]nsupported|[Cc]annot (use|be used))\b'
    - 'ValueError: .{0,200}\b(must|should|requires?|(not|only) (supported|compatible)|[Uu]nsupported|[Cc]annot (use|be used))\b'
  means: [config, "no", neither]
  kind: traceback
  says: One of the program's own checks refuses what it was given.
  alone: {cause: unknown, retry: once}
  source: The wording of the checks in megatron-core, Megatron-LM and transformers

# Deaths with no reason given
- name: killed
  match:
    - 'srun: error: (?P<hosts>\S+): tasks? (?P<tasks>[\d,-]+): (Killed|Exited with exit code 137)'
    - 'exitcode *: -9 \(pid'
    - 'failed \(exitcode: -9\)'
    - 'exits with return code = -9\b'
    - 'terminated with signal SIGKILL'
    - 'line \d+: +\d+ Killed'
    - 'noticed that process rank \d+ with PID \d+ on node (?P<hosts>[\w.-]+) exited on signal 9\b'
    - 'Killed(?<![^\]]Killed)$'
    - 'died with <Signals\.SIGKILL'
    - 'Child process with PID \d+ terminated with code -9\b'
  means: [unknown, "yes", suspect]
  kind: death
  says: A process was killed from outside. If that repeats, see whether the node ran out of main memory.
  source: Slurm, src/srun/launch.c; torch, distributed/elastic/multiprocessing and multiprocessing/spawn.py; DeepSpeed, launcher/launch.py; bash; PRRTE, help-prun.txt; Python, subprocess; Lightning
- name: bus-error
  match:
    - 'srun: error: (?P<hosts>\S+): tasks? (?P<tasks>[\d,-]+): (Bus error|Exited with exit code 135)'
    - 'exitcode *: -7 \(pid'
    - 'failed \(exitcode: -7\)'
    - 'exits with return code = -7\b'
    - 'terminated with signal SIGBUS'
    - 'line \d+: +\d+ Bus error'
    - 'Fatal Python error: Bus error'
    - 'Caught signal 7 \('
    - 'noticed that process rank \d+ with PID \d+ on node (?P<hosts>[\w.-]+) exited on signal 7\b'
    - '\] Signal: Bus error'
    - 'Bus error \(core dumped\)'
    - 'died with <Signals\.SIGBUS'
  means: [memory, "yes", neither]
  kind: death
  says: A process had a bus error. Most often /dev/shm is too small, so enlarge the container's. Otherwise a mapped file was lost or cut short.
  alone: {cause: unknown, role: suspect, says: "A process had a bus error on one host. Its /dev/shm may be full, or it may have lost a mapped file."}
  source: The sources of `crashed`
- name: crashed
  match:
    - 'srun: error: (?P<hosts>\S+): tasks? (?P<tasks>[\d,-]+): (Segmentation|Illegal inst|Floating point|Exited with exit code 13[269])'
    - 'exitcode *: -(4|8|11) \(pid'
    - 'failed \(exitcode: -(4|8|11)\)'
    - 'exits with return code = -(4|8|11)\b'
    - 'terminated with signal SIG(SEGV|ILL|FPE)'
    - 'line \d+: +\d+ (Segmentation fault|Illegal instruction)'
    - 'Fatal Python error: (Segmentation fault|Illegal instruction|Floating)'
    - 'Caught signal (4|8|11) \('
    - 'noticed that process rank \d+ with PID \d+ on node (?P<hosts>[\w.-]+) exited on signal (4|8|11)\b'
    - '\] Signal: (Segmentation fault|Illegal instruction|Floating point)'
    - 'Segmentation fault( \(core dumped\))?$'
    - 'Illegal instruction \(core dumped\)'
    - 'died with <Signals\.SIG(SEGV|ILL|FPE)'
  means: [unknown, "yes", suspect]
  kind: death
  says: A process crashed in compiled code.
  source: Slurm, src/srun/launch.c; torch, distributed/elastic/multiprocessing and multiprocessing/spawn.py; DeepSpeed, launcher/launch.py; bash; Python, faulthandler; UCX, src/ucs/debug/debug.c; PRRTE, help-prun.txt; Python, subprocess
- name: aborted
  match:
    - 'srun: error: (?P<hosts>\S+): tasks? (?P<tasks>[\d,-]+): (Aborted|Exited with exit code 134)'
    - 'exitcode *: -6 \(pid'
    - 'failed \(exitcode: -6\)'
    - 'exits with return code = -6\b'
    - 'Fatal Python error: Aborted'
    - 'noticed that process rank \d+ with PID \d+ on node (?P<hosts>[\w.-]+) exited on signal 6\b'
    - 'terminate called (after throwing|without an active)'
    - '\] Signal: Aborted \(6\)'
    - 'Aborted +\(core dumped\)'
    - 'died with <Signals\.SIGABRT'
    - 'terminated with signal SIGABRT'
  means: [unknown, "yes", suspect]
  kind: abort
  says: A process aborted itself.
  source: Slurm, src/srun/launch.c; torch, distributed/elastic/multiprocessing; DeepSpeed, launcher/launch.py; Python, faulthandler; PRRTE, help-prun.txt; libstdc++; Python, subprocess

# Ranks that waited for another
- name: barrier-absent
  match: ['Ranks? (?P<ranks>\d+(, \d+)*) failed to pass monitoredBarrier']
  means: [hang, "yes", names]
  kind: stall
  says: Some ranks never reached a barrier.
  source: torch, libtorch_cpu.so
- name: collective-timeout
  match:
    - 'Watchdog caught collective operation timeout'
    - 'Received a dump signal due to a collective timeout'
    - 'Timed out waiting \d+ms for (send|recv) operation'
    - 'timed out in monitoredBarrier'
  means: [hang, "yes", victim]
  kind: stall
  says: Ranks waited in vain for a collective, so suspect one that reports nothing. At the same step twice, it is the code or the data.
  source: torch, libtorch_cuda.so and libtorch_cpu.so; gloo, transport/tcp/unbound_buffer.cc
- name: watchdog-stuck
  match: ['watchdog got stuck for \d+ seconds']
  means: [hang, "yes", victim]
  kind: stall
  says: A call to CUDA or NCCL never returned.
  source: torch, libtorch_cuda.so
- name: rendezvous-timeout
  match:
    - 'Timed out after \d+ seconds waiting for clients'
    - 'Timed out initializing process group in store based barrier'
    - 'client socket has (timed out after|failed to connect to any network address)'
    - 'RendezvousTimeoutError'
  means: [unknown, once, victim]
  kind: stall
  says: Not all ranks arrived at the rendezvous. If that repeats, check the world size and MASTER_ADDR.
  source: torch, libtorch_cpu.so, distributed/distributed_c10d.py and distributed/elastic/rendezvous/api.py
- name: store-timeout
  match: ['wait timeout after \d+ms, keys', 'Error: Socket Timeout']
  means: [hang, "yes", victim]
  kind: stall
  says: A rank waited in vain for another to publish a key in the store.
  source: torch, libtorch_cpu.so and c10d/Utils.hpp

# Echoes, from the most telling to the least
- name: nccl-peer-lost
  match: ['remote process exited or there was a network error', 'ncclRemoteError', 'Connection closed by remote peer']
  means: [network, "yes", victim]
  kind: echo
  says: NCCL lost a peer, or the network to it. The first error is in that peer's log.
  source: NCCL, src/init.cc and src/misc/socket.cc
- name: cannot-connect
  match:
    - 'NCCL WARN .{0,60}([Cc]onnect to \S+ failed|exceeded error retry count|Call to (recv|send).{0,80} failed)'
    - 'Gloo connectFullMesh failed'
    - 'socket(Start|Poll)Connect: [Cc]onnect '
    - 'Socket recv failed while polling for opId'
  means: [network, "yes", victim]
  kind: echo
  says: A rank could not reach a peer. If that happens at every start, check NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME.
  source: NCCL, src/os/linux.cc, and src/misc/socket.cc in 2.18; torch, libtorch_cpu.so
- name: step-io
  match: ['aborting, io error with slurmstepd on node', 'error: Cannot communicate with node \d']
  means: [network, "yes", neither]
  kind: teardown
  says: srun lost its connection to a node.
  source: Slurm, src/api/step_launch.c
- name: nccl-misused
  match: ['NCCL [Ee]rror.{0,200}, invalid (usage|argument)', 'ncclInvalid(Usage|Argument): ']
  means: [config, once, neither]
  kind: echo
  says: NCCL refuses how it was called. Check its variables, and that each rank has a GPU of its own.
  source: NCCL, src/init.cc; torch, libtorch_cuda.so
- name: nccl-failed
  match: ['unhandled (system|cuda) error', 'nccl(System|UnhandledCuda|Internal)Error', 'NCCL error( in)?: ', 'NCCL communicator was aborted']
  means: [unknown, "yes", victim]
  kind: echo
  says: A call to NCCL failed. With NCCL_DEBUG=INFO, NCCL says more.
  source: NCCL, src/init.cc; torch, libtorch_cuda.so
- name: store-lost
  match:
    - 'Failed to check the "should dump" flag'
    - 'ailed to (recv, got|send, sent) 0 bytes'
    - 'DistNetworkError: '
    - 'Rendezvous(Connection|Closed)Error'
    - 'Observed flight recorder dump signal'
  means: [unknown, "yes", victim]
  kind: echo
  says: A rank lost the rendezvous store, or heard through it of a failure. Read the log of rank 0, which holds the store.
  source: torch, libtorch_cuda.so, c10d/Utils.hpp and distributed/elastic/rendezvous/api.py
- name: peer-lost
  match: ['Connection (closed|reset) by peer', 'gloo/transport/\S+ (Read error|writev|Socket closed)', 'Error: (\[Errno 32\] )?Broken pipe']
  means: [unknown, "yes", victim]
  kind: echo
  says: A rank lost its connection to a peer that had exited. The reason is in that peer's log.
  source: gloo, transport/tcp/pair.cc; glibc, ECONNRESET and EPIPE
- name: task-not-started
  match: ['srun: error: task \d+ launch failed: ', 'error: spank: required plugin \S+ \w+\(\) failed']
  means: [config, once, neither]
  kind: teardown
  says: A Slurm plugin could not set the tasks up. Check srun's --mpi and container options; slurmd's log on the node has the reason.
  source: Slurm, src/api/step_launch.c and src/common/spank.c
- name: launch-failed
  match:
    - 'error: Application launch failed'
    - 'error: Unable to (create step|confirm allocation) for job'
    - 'error: Slurm job \d+ has expired'
    - 'Task launch for \S+ failed'
    - 'aborted before step completely launched'
    - 'error: timeout waiting for task launch'
  means: [unknown, "yes", neither]
  kind: teardown
  says: Slurm did not start the tasks.
  source: Slurm, src/srun/launch.c, src/srun/allocate.c and src/api/step_launch.c
- name: command-missing
  match: [': command not found', '\.sh: \d+: \S+: not found$', 'slurm_script: \d+: \S+: not found$']
  means: [config, "no", neither]
  kind: echo  # A shell goes on after it, so any other failure is the likelier one.
  says: The shell found no such command. Load its module or activate its environment in the job.
  source: bash
- name: exit-not-found
  match: ['srun: error: (?P<hosts>\S+): tasks? (?P<tasks>[\d,-]+): Exited with exit code 12[67]']
  means: [config, "no", neither]
  kind: echo
  says: A shell could not find or run a command. Check the job's PATH and modules.
  source: Slurm, src/srun/launch.c; bash, exit statuses
- name: terminated
  match: ['srun: error: (?P<hosts>\S+): tasks? (?P<tasks>[\d,-]+): (Terminated|Interrupt|Hangup|Exited with exit code 143)']
  means: [unknown, "yes", victim]
  kind: teardown
  says: The tasks were told to end, and the log does not say why.
  source: Slurm, src/srun/launch.c
- name: task-exit
  match:
    - 'srun: error: (?P<hosts>\S+): tasks? (?P<tasks>[\d,-]+): \w'
    - 'exitcode *: -?[1-9]\d* \(pid'
    - 'failed \(exitcode: -?\d+\)'
    - 'exits with return code = -?[1-9]'
    - 'ChildFailedError'
    - 'MPI_ABORT was invoked on rank'
    - 'detected that one or more processes exited with non-zero status'
    - '\*\*\* An error occurred in MPI_'
    - '\[INFO\] \[launch\.py:\d+:sigkill_handler\] Killing subprocess'
    - 'Child process with PID \d+ terminated with code'
    - 'CalledProcessError: Command .{1,200}python[\d.]*., .-u., '
    - 'BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES'
  means: [unknown, "yes", neither]
  kind: echo
  says: A process exited with an error.
  source: Slurm, src/srun/launch.c; torch, distributed/elastic/multiprocessing; DeepSpeed, launcher/launch.py; Open MPI's help texts; Lightning; MPICH
- name: signalled
  match: ['SignalException: Process \d+ got signal', 'Received \S+ death signal', 'KeyboardInterrupt$', 'is killed by signal: Terminated']
  means: [unknown, "yes", victim]
  kind: echo
  says: A process was told to end, and the log does not say by whom.
  source: torch, distributed/elastic (multiprocessing/api.py, agent/server/api.py) and libtorch_python.so; Python
- name: step-cancelled
  match:
    - '\*\*\* (STEP|JOB) \S+ ON \S+ (CANCELLED AT|FAILED \()'
    - 'srun: (launch/slurm: )?(_step_signal: )?(Terminating (StepId|job step)|Job step aborted|Force Terminated)'
  means: [unknown, "yes", victim]
  kind: teardown
  says: Slurm ended the step, as it does after one of its tasks has failed.
  source: Slurm, src/slurmd/slurmstepd/req.c, src/api/step_launch.c, src/srun/launch.c, and launch_slurm.c in 20.11
- name: launcher-error
  match: ['srun: (error|fatal): (?!.{0,80}(retrying|ignor))', 'salloc: error: ', 'sbatch: error: Batch job submission failed', 'FATAL: {3}']
  means: [unknown, "yes", neither]
  kind: warning
  says: Slurm or the container's runtime reported an error.
  source: Slurm, src/common/log.c; Apptainer, pkg/sylog

# The trainer's own end. Job scripts echo such words whatever happened, so only a trainer's exact wording belongs here.
- name: finished
  match:
    - '\[after training is done\]'
    - '\[exiting program (at iteration|after [\d.]+ minutes)'
    - 'INFO - Training completed$'
    - 'Training completed\. Do not forget'
    - 'train_runtime.?( *=|:) .?\d'
    - 'Trainer\.fit. stopped: .max_(steps|epochs)='
  means: [unknown, "no", neither]
  kind: finish
  says: The trainer finished.
  source: Megatron-LM, training/training.py; torchtitan, trainer.py; transformers, trainer.py; Lightning, loops/fit_loop.py

# Reasons, from the most telling to the least
- name: nccl-warning
  match: ['NCCL WARN (?!Could not find a path for pattern)']
  means: [unknown, "yes", neither]
  kind: reason
  explains: [nccl-failed, nccl-misused]
  says: NCCL warned of something.
  source: NCCL, src/debug.cc
- name: enroot-error
  match: ['pyxis: +(enroot-\w+: |nvidia-container-cli: |\[ERROR\] |curl: |\w+: cannot |FATAL ERROR)']
  means: [unknown, "yes", neither]
  kind: reason
  explains: [container-creation, task-not-started]
  says: enroot or one of its programs failed.
  source: Pyxis, common.c; enroot, src/common.sh
- name: cpp-exception
  match: ['what\(\): +\S']
  means: [unknown, "yes", neither]
  kind: reason
  explains: [aborted]
  says: C++ code threw an exception.
  source: libstdc++
- name: environment-setup
  match: ['Lmod has detected the following error', 'ModuleCmd_Load\.c\(\d+\):ERROR', 'ERROR: Unable to locate a modulefile', 'CondaError: ', 'CommandNotFoundError: ', 'EnvironmentNameNotFound: ']
  means: [config, "no", neither]
  kind: error
  explains: [task-exit, python-import, command-missing, program-missing]
  says: The job script could not load a module or activate an environment.
  source: Lmod; Environment Modules; conda
- name: shell-error
  match: [': line \d+: \S+: (No such file or directory|Permission denied|unbound variable)$']
  means: [config, "no", neither]
  kind: warning
  explains: [task-exit, exit-not-found]
  says: The job script names a file or a variable that it cannot use.
  source: bash
- name: bare-exception
  match: ['Error(: \S|$)', 'Exception: \S']
  means: [unknown, "yes", neither]
  kind: error
  explains: &bare-exits [task-exit, task-not-started, launch-failed, mpi-start, aborted, step-cancelled, terminated]
  says: The log ends with an error.
  source: Python
- name: some-error
  match: ['ERROR\b(?!:torch\.distributed)', 'error: \S', 'FATAL\b', 'CRITICAL\b', 'Assertion .{1,200} failed']
  means: [unknown, "yes", neither]
  kind: reason
  explains: *bare-exits
  says: A program reported an error.
  source: Python's logging; Slurm, src/common/log.c; glibc, assert
