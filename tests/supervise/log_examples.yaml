# Model-labelled lines in the wording of each signature's source, with made-up hosts and numbers. Each pattern has one.
xid-memory: ["NVRM: Xid (PCI:0000:00:00): 94, pid=1234, name=python3, Contained ECC error"]
xid-bus: ["NVRM: Xid (PCI:0000:3b:00): 79, pid=0", "NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus."]
xid-firmware: ["NVRM: Xid (PCI:0000:00:00): 119, pid=1234, name=python, Timeout after 45s of waiting for RPC response from GPU4 GSP!"]
xid-nvlink: ["NVRM: Xid (PCI:0000:07:00): 74, pid=12, NVLink: fatal error detected on link 3", "nvidia-nvswitch0: SXid (PCI:0000:c4:00.0): 20034, Fatal, Link 30 LTSSM Fault Up"]
xid-survivable: ["NVRM: Xid (PCI:0000:07:00): 63, pid=12, Row Remapper: New row marked for remapping"]
xid-application: ["NVRM: Xid (PCI:0000:07:00): 31, pid=12, name=python, Ch 00000008, intr 00000000. MMU Fault"]
gpu-ecc: ["RuntimeError: CUDA error: uncorrectable ECC error encountered", "error( cudaErrorECCUncorrectable)", "failed: CUDA_ERROR_ECC_UNCORRECTABLE"]
gpu-lost: ["Unable to determine the device handle for GPU 0000:00:00.0: Unknown Error", "NVMLError_GpuIsLost: GPU is lost", "[GPU requires reset]", "NVMLError_ResetRequired: GPU requires restart"]
node-failure: ["srun: error: Node failure on node002"]
unkillable: ["error: *** JOB 1001 STEPD TERMINATED ON node001 AT 2026-01-01T00:00:00 DUE TO JOB NOT ENDING WITH SIGNALS ***"]
cpu-binding:
  - "srun: error: CPU binding outside of job step allocation, allocated CPUs are: 0x3."
  - "srun: error: Task launch for StepId=7.0 failed on node n1: Unable to satisfy cpu bind request"
launch-on-node: ["srun: error: Task launch for StepId=7.0 failed on node n3: Communication connection failure"]
job-node-failure: ["slurmstepd: error: *** JOB 1001 ON node001 CANCELLED AT 2026-01-01T00:00:00 DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ***"]
job-time-limit:
  - "[2026-01-01T00:00:00.000] error: *** JOB 1001 ON node001 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***"
  - "slurmstepd: error: *** JOB 1001 ON node001 CANCELLED AT 1 Jan 00:00 DUE TO TIME LIMIT ***"
  - "error: *** job 1001 CANCELLED DUE TO TIME LIMIT ***"
  - "error: *** step 1001.0 CANCELLED DUE TO TIME LIMIT ***"
job-preempted:
  - "slurmstepd-n1: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***"
  - "error: *** PREEMPTION for job 1001 ***"
  - "error: *** PREEMPTION for step 1001.0 ***"
psslurm-node-failure: ["job 1001 terminated due to failure of node jpbo-001-44", "step 1001.0 terminated due to failed node jwb0042"]
job-cancelled:
  - "[2026-01-01T00:00:00.000] error: *** JOB 1001 ON node001 CANCELLED AT 2026-01-01T00:00:00 DUE to SIGNAL Terminated ***"
  - "slurmstepd: error: *** JOB 1001 ON node001 CANCELLED AT 2026-01-01T00:00:00 ***"
gpu-allocator:
  - "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 55.88 GiB. GPU 0 has a total capacity of 178.35 GiB of which 10.00 GiB is free."
  - "RuntimeError: HIP out of memory. Tried to allocate 2.00 GiB"
gpu-memory-outside-allocator:
  - "RuntimeError: CUDA error: out of memory"
  - "RuntimeError: HIP error: out of memory"
  - "n1:12:13 [0] include/alloc.h:228 NCCL WARN Cuda failure 2 'out of memory'"
  - "n1:12:13 [0] include/alloc.h:333 NCCL WARN Failed to CUDA calloc 10485760 bytes"
  - "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
host-oom-kill:
  - "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0. Some of the step tasks have been OOM Killed."
  - "slurmstepd: error: Detected 2 oom-kill event(s) in StepId=7.batch. Some of your processes may have been killed by the cgroup out-of-memory handler."
  - "srun: error: n2: task 5: Out Of Memory"
  - "slurmstepd: error: Exceeded job memory limit"
  - "slurmstepd: error: StepId=7.0 exceeded memory limit (2049 > 2048), being killed"
  - "Out of memory: Killed process 1234 (python) total-vm:79905000kB, anon-rss:22957108kB"
locked-memory:
  - "node001:1234:1250 [0] NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"
host-allocation:
  - "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 8000000000 bytes."
  - "  what():  std::bad_alloc"
  - "OSError: [Errno 12] Cannot allocate memory"
  - "MemoryError"
loader-shared-memory:
  - "RuntimeError: DataLoader worker (pid 1234) is killed by signal: Bus error. It is possible that dataloader's workers are out of shared memory."
  - "ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm)."
loader-killed: ["RuntimeError: DataLoader worker (pid 12) is killed by signal: Killed."]
shared-memory-full:
  - "n1:12:13 [0] NCCL WARN Error while creating shared memory segment /dev/shm/nccl-abc (size 9637888), error: No space left on device (28)"
  - "n1:12:13 [0] NCCL WARN Error: failed to extend /dev/shm/nccl-abc to 9637892 bytes"
  - "RuntimeError: unable to write to file </torch_12_34_0>: No space left on device (28)"
nvlink:
  - "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution"
  - "torch.AcceleratorError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"
gpu-unknown-error:
  - "what():  CUDA error: unknown error"
  - "RuntimeError: CUDA unknown error - this may be due to an incorrectly set up environment"
  - "n1:12:13 [0] NCCL WARN Cuda failure 999 'unknown error'"
  - "RuntimeError: CUDA driver initialization failed, you might not have a CUDA gpu."
gpu-busy: ["cudaSetDevice(cuda_device_id) error( cudaErrorDevicesUnavailable): CUDA-capable device(s) is/are busy or unavailable"]
fabric-manager:
  - "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized"
  - "n1:12:13 [0] NCCL WARN Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA error 1 'invalid argument'."
gpu-launch-failure: ["CUDA error: unspecified launch failure", "CUDA error: the launch timed out and was terminated", "CUDA error: hardware stack error"]
driver-not-running: ["NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.", "Failed to initialize NVML: Driver/library version mismatch"]
no-gpu:
  - "RuntimeError: No CUDA GPUs are available"
  - "RuntimeError: No HIP GPUs are available"
  - "RuntimeError: CUDA error: no CUDA-capable device is detected"
  - "RuntimeError: Found no NVIDIA driver on your system."
  - "ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!"
device-ordinal: ["node001:1234:1250 [0] transport/p2p.cc:275 NCCL WARN Cuda failure 101 'invalid device ordinal'"]
staffel-gpu-missing: ["This rank needs GPU 3, and sees 3 (CUDA_VISIBLE_DEVICES=0,1,2). Check the node with nvidia-smi."]
amd-gpu-hang: ["HW Exception by GPU node-4 (Agent handle: 0x55) reason :GPU Hang", "amdgpu 0000:3d:00.0: amdgpu: GPU reset begin!"]
device-assert:
  - "RuntimeError: CUDA error: device-side assert triggered"
  - "Indexing.cu:1308: indexSelectLargeIndex: block: [3,0,0], thread: [96,0,0] Assertion `srcIndex < srcSelectDimSize` failed."
  - "IndexError: index out of range in self"
driver-too-old:
  - "CUDA error: CUDA driver version is insufficient for CUDA runtime version"
  - "RuntimeError: The NVIDIA driver on your system is too old (found version 11040)."
  - "Error 803: system has unsupported display driver / cuda driver combination"
  - "Error 804: forward compatibility was attempted on non supported HW"
  - "CUDA error: the provided PTX was compiled with an unsupported toolchain."
wrong-gpu-build:
  - "RuntimeError: CUDA error: no kernel image is available for execution on the device"
  - "RuntimeError: HIP error: invalid device function"
  - "hipErrorNoBinaryForGpu: Unable to find code object for all current devices!"
  - "AssertionError: Torch not compiled with CUDA enabled"
bad-gpu-access:
  - "RuntimeError: CUDA error: an illegal memory access was encountered"
  - "RuntimeError: CUDA error: misaligned address"
  - "Memory access fault by GPU node-4 (Agent handle: 0x152e220) on address (nil). Reason: Page not present or supervisor privilege."
  - "Queue 0x7f aborting with error : HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION"
gpu-library: ["RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`", "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"]
miopen-cache: ["RuntimeError: miopenStatusInternalError"]
shared-gpu:
  - "n1:12:13 [0] init.cc:943 NCCL WARN Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000"
  - "n1:12:13 [0] NCCL WARN Multiple Ranks are using the same GPU/Partition."
nccl-interface: ["n1:12:13 [0] NCCL WARN Bootstrap : no socket interface found", "n1:12:13 [0] NCCL WARN NET/Socket : No usable listening interface found"]
gloo-interface: ["RuntimeError: [enforce fail at gloo/transport/tcp/device.cc:84] ifa != nullptr. Unable to find address for: ib"]
nccl-network-plugin: ["n1:12:13 [0] NCCL WARN Failed to initialize any NET plugin", "n1:12:13 [0] NCCL WARN Error: network IB not found."]
nccl-mismatch:
  - "n1:12:13 [0] NCCL WARN Mismatched NCCL version detected : rank 4 version 22703 rank 0 version 22605"
  - "n1:12:13 [0] NCCL WARN Bootstrap Root : rank 1 of 8 ranks has already checked in"
link-layers:
  - "n1:12:13 [0] NCCL WARN NET/IB : Attempted to connect incompatible devices: [0]mlx5_0:1/IB and [1]mlx5_1:1/RoCE. Try selecting NICs of only one link type"
collective-mismatch:
  - "RuntimeError: Detected mismatch between collectives on ranks. Rank 0 is running collective"
  - "RuntimeError: DDP expects same model across all ranks, but Rank 0 has 12 params"
  - "RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one."
rendezvous-variables:
  - "ValueError: Error initializing torch.distributed using env:// rendezvous: environment variable RANK expected, but not set"
  - "KeyError: 'LOCAL_RANK'"
no-verbs:
  - "node001:1234:1250 [0] NCCL WARN Failed to open libibverbs.so[.1]"
  - "n1:12:13 [0] NCCL INFO Count not open libibverbs.so.1"
low-memlock:
  - "libibverbs: Warning: RLIMIT_MEMLOCK is 65536 bytes."
no-infiniband: ["node001:1234:1250 [0] NCCL INFO NET/IB : No device found."]
ib-fatal-event:
  - "n1:12:13 [0] NCCL WARN NET/IB : mlx5_0:1 async fatal event: local catastrophic error"
  - "n1:12:13 [0] NCCL WARN NET/IB : Got async event : local catastrophic error"
ib-port-error:
  - "node001:1234:1250 [0] NCCL WARN NET/IB : Got async event : port error"
  - "n1:12:13 [0] NCCL WARN NET/IB : mlx5_0:1 Got async error event: port error"
  - "n1:12:13 [0] NCCL WARN NET/IB : mlx5_0:1 Got non-fatal async event: port error(10)"
port-in-use:
  - "RuntimeError: The server socket has failed to listen on any local network address. port: 29500, useIpv6: 0, code: -98, name: EADDRINUSE, message: address already in use"
  - "OSError: [Errno 98] Address already in use"
ib-completion:
  - "node001:1234:1250 [0] NCCL WARN NET/IB : Got completion from peer 192.0.2.2<38560> with error 12, opcode 0, len 0, vendor err 129"
  - "n1:12:13 [0] NCCL WARN NET/IB: Got completion from peer 192.0.2.2<38560> with status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0) vendor_err=129"
  - "n1:12:13 [0] NCCL WARN NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129"
ofi-completion: ["n1:12:13 [0] NCCL WARN NET/OFI Request 0x7f completed with error. RC: 113. Error: 2 (UNDELIVERABLE)"]
ib-queue-pair: ["n1:12:13 [0] NCCL WARN Call to ibv_modify_qp failed with 110 Connection timed out"]
controller-silent:
  - "srun: error: Unable to confirm allocation for job 7: Socket timed out on send/recv operation"
  - "srun: error: Unable to create step for job 7: Unable to contact slurm controller (connect failure)"
  - "srun: error: Unable to create step for job 7: Communication connection failure"
controller-silent-to-others: ["slurm_load_jobs error: Socket timed out on send/recv operation", "sbatch: error: Batch job submission failed: Unable to contact slurm controller (connect failure)"]
request-refused:
  - "srun: error: Unable to create step for job 7: More processors requested than permitted"
  - "sbatch: error: Batch job submission failed: Invalid account or account/partition combination specified"
  - "srun: error: Only allocated 2 nodes asked for 4"
inherited-variables:
  - "srun: fatal: SLURM_MEM_PER_CPU, SLURM_MEM_PER_GPU, and SLURM_MEM_PER_NODE are mutually exclusive."
  - "srun: fatal: cpus-per-task set by two different environment variables SLURM_CPUS_PER_TASK=4 != SLURM_TRES_PER_TASK=cpu=8"
  - "srun: fatal: cpus_per_task set by two different environment variables SLURM_CPUS_PER_TASK=4 != SLURM_TRES_PER_TASK=cpu:8"
output-file: ["slurmstepd: error: Could not open stdout file /scratch/a/rank-0.log: No such file or directory", "slurmstepd: error: _fork_all_tasks: IO setup failed: Permission denied"]
quota: ["OSError: [Errno 122] Disk quota exceeded"]
disk-full: ["OSError: [Errno 28] No space left on device"]
client-evicted:
  - "BrokenPipeError: [Errno 108] Cannot send after transport endpoint shutdown: '/scratch/run/file'"
  - "LustreError: 167-0: This client was evicted by fs-OST0000; in progress operations using this service will fail."
stale-handle: ["OSError: [Errno 116] Stale file handle"]
mount-gone: ["OSError: [Errno 107] Transport endpoint is not connected: '/opt/torch/nn.py'", "ls: cannot access '/scratch': Transport endpoint is not connected"]
io-error: ["OSError: [Errno 5] Input/output error", "OSError: [Errno 121] Remote I/O error", "cp: error reading 'a.bin': Input/output error"]
read-only: ["OSError: [Errno 30] Read-only file system: '/home/a/.triton'"]
checkpoint-write:
  - "RuntimeError: [enforce fail at inline_container.cc:857] . PytorchStreamWriter failed writing file data/322: file write failed"
  - "RuntimeError: [enforce fail at inline_container.cc:595] . unexpected pos 704 vs 598"
checkpoint-read:
  - "RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory"
  - "_pickle.UnpicklingError: pickle data was truncated"
  - "_pickle.UnpicklingError: invalid load key, 'v'."
  - "SafetensorError: Error while deserializing header: MetadataIncompleteBuffer"
staffel-data-changed: ["/data/web.bin is gone, or has changed since the submit. Restore it, or submit again."]
loop-device:
  - "FATAL:   container creation failed: mount /proc/self/fd/3->/var/apptainer/mnt/session/rootfs error: while mounting image /proc/self/fd/3: failed to find loop device: could not attach image file to loop device"
bind-path:
  - "FATAL:   container creation failed: mount hook function failure: mount /data->/data error: while mounting /data: destination /data doesn't exist in container"
image-unusable: ["FATAL:   While checking container encryption: could not open image /a/b.sif: failed to retrieve path for /a/b.sif"]
user-namespaces: ["ERROR  : Failed to create user namespace: user namespace disabled"]
container-creation:
  - "FATAL:   container creation failed: failed to resolve session directory"
  - "slurmstepd: error: pyxis: couldn't start container"
not-finite:
  - "RuntimeError: Rank 2, node node001, device 2, iteration 100: Unexpected result nan (message='found NaN in local grad norm for bucket #0 in backward pass before data-parallel communication collective')"
  - "RuntimeError: Function 'MulBackward0' returned nan values in its 0th output."
not-finite-overall:
  - "Step 12 has loss nan and gradient norm None. It reached no checkpoint."
  - "RuntimeError: The total norm of order 2.0 for gradients from `parameters` is non-finite, so it cannot be clipped."
  - "ValueError: Loss is NaN"
  - "ValueError: nan loss encountered"
  - "Exception: NaN detected in the loss"
  - "Loss or gradient norm is not finite on at least one rank at step 12"
  - "Loss is nan, stopping training"
  - "Batch 12: Invalid loss, terminating training"
  - "FloatingPointError: gradients are Nan/Inf"
  - "ERROR:tensorflow:Model diverged with loss = NaN."
loss-scale: ["Exception: Current loss scale already at minimum - cannot decrease scale anymore. Exiting run.", "FloatingPointError: Minimum loss scale reached (0.0001)."]
shared-library:
  - "python: error while loading shared libraries: libpython3.11.so.1.0: cannot open shared object file: No such file or directory"
  - "ImportError: libcudnn.so.9: cannot open shared object file: No such file or directory"
  - "ImportError: /lib64/libc.so.6: version `GLIBC_2.32' not found (required by /a/b.so)"
python-import: ["ModuleNotFoundError: No module named 'megatron'", "ImportError: cannot import name 'a' from 'b'", "/usr/bin/python3: No module named torch"]
program-missing:
  - "slurmstepd: error: execve(): python: No such file or directory"
  - 'FATAL:   "python": executable file not found in $PATH'
  - "python3: can't open file '/a/train.py': [Errno 2] No such file or directory"
  - "bash: /a/bin/torchrun: /a/bin/python: bad interpreter: No such file or directory"
  - "bash: /a/bin/python: cannot execute binary file: Exec format error"
  - "/a/rank.sh: line 31: exec: python: not found"
arguments: ["pretrain_gpt.py: error: unrecognized arguments: --fast", "hydra.errors.MissingConfigException: Cannot find primary config", "omegaconf.errors.ConfigKeyError: Key 'lr' is not in struct"]
syntax: ["SyntaxError: invalid syntax", "IndentationError: unexpected indent", "slurm_script: line 9: syntax error near unexpected token `fi'"]
layout:
  - "RuntimeError: world_size (6) is not divisible by 4"
  - "AssertionError: Check batch related parameters. train_batch_size is not equal to micro_batch_per_gpu * gradient_acc_step * world_size"
  - "ValueError: You set `devices=4` in Lightning, but the number of tasks per node configured in SLURM `--ntasks-per-node=1` does not match."
  - "AssertionError: Invalid parallel dims: dp_replicate(1) * dp_shard(4) != WORLD_SIZE(6)"
checkpoint-mismatch:
  - "RuntimeError: Error(s) in loading state_dict for GPTModel:"
  - "CheckpointingException: Global shape mismatch for loaded (torch.Size([8])) and expected ((4,)) tensor"
  - "AssertionError: num_layers value from checkpoint (24) is not equal to the input argument value (12)."
  - "AssertionError: OptimizerParamScheduler: class input value 10 and checkpointvalue 20 for total number of iterations do not match"
  - "RuntimeError: Missing key in checkpoint state_dict: model.norm.weight."
  - "ValueError: Size mismatch between saved torch.Size([8]) and current: torch.Size([4]) for a"
  - "ValueError: loaded state dict has a different number of parameter groups"
  - "deepspeed.runtime.zero.utils.ZeRORuntimeException: The checkpoint being loaded used a DP world size of 8"
file-missing: ["FileNotFoundError: [Errno 2] No such file or directory: '/data/web.idx'", "PermissionError: [Errno 13] Permission denied: '/data'"]
open-files: ["OSError: [Errno 24] Too many open files"]
killed:
  - "srun: error: n2: task 7: Killed"
  - "  exitcode  : -9 (pid: 12)"
  - "E0101 00:00:00.000000 12 torch/distributed/elastic/multiprocessing/api.py:869] failed (exitcode: -9) local_rank: 0 (pid: 13) of binary: python"
  - "[ERROR] [launch.py:341:sigkill_handler] ['python', 'train.py'] exits with return code = -9"
  - "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGKILL"
  - "slurm_script: line 9:  1234 Killed                  python train.py"
  - "mpirun noticed that process rank 3 with PID 0 on node n2 exited on signal 9 (Killed)."
  - "Killed"
  - "Loading checkpoint shards:   0%|  | 0/2 [00:00<?, ?it/s]Killed"
  - "subprocess.CalledProcessError: Command '['python']' died with <Signals.SIGKILL: 9>."
  - "[rank: 3] Child process with PID 170 terminated with code -9. Forcefully terminating all other processes"
crashed:
  - "srun: error: n2: tasks 4-5: Segmentation fault (core dumped)"
  - "  exitcode  : -11 (pid: 12)"
  - "failed (exitcode: -11) local_rank: 0 (pid: 13) of binary: python"
  - "['python', 'train.py'] exits with return code = -11"
  - "process 1 terminated with signal SIGSEGV"
  - "slurm_script: line 9:  1234 Segmentation fault      python train.py"
  - "Fatal Python error: Segmentation fault"
  - "[n1:12:0:12] Caught signal 11 (Segmentation fault: address not mapped to object at address (nil))"
  - "mpirun noticed that process rank 3 with PID 0 on node n2 exited on signal 11 (Segmentation fault)."
  - "[n1:12] Signal: Segmentation fault (11)"
  - "Segmentation fault (core dumped)"
  - "Illegal instruction (core dumped)"
  - "subprocess.CalledProcessError: Command '['python']' died with <Signals.SIGSEGV: 11>."
aborted:
  - "srun: error: n2: task 4: Aborted (core dumped)"
  - "  exitcode  : -6 (pid: 12)"
  - "failed (exitcode: -6) local_rank: 0 (pid: 13) of binary: python"
  - "['python', 'train.py'] exits with return code = -6"
  - "Fatal Python error: Aborted"
  - "mpirun noticed that process rank 3 with PID 0 on node n2 exited on signal 6 (Aborted)."
  - "terminate called after throwing an instance of 'c10::Error'"
  - "[n1:12] Signal: Aborted (6)"
  - "train.sh: line 9:  1234 Aborted                 (core dumped) python train.py"
  - "subprocess.CalledProcessError: Command '['python']' died with <Signals.SIGABRT: 6>."
  - "process 1 terminated with signal SIGABRT"
barrier-absent: ["RuntimeError: [Rank 0]: Ranks 2, 3 failed to pass monitoredBarrier in 5000 ms"]
collective-timeout:
  - "[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=70426, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=1800000) ran for 1800076 milliseconds before timing out."
  - "[PG ID 0 PG GUID 0(default_pg) Rank 4] Received a dump signal due to a collective timeout from rank 1"
  - "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 5000ms for recv operation to complete"
  - "RuntimeError: Rank 0 timed out in monitoredBarrier after 5000 ms."
watchdog-stuck: ["[PG ID 0 PG GUID 0(default_pg) Rank 2] ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress"]
rendezvous-timeout:
  - "torch.distributed.DistStoreError: Timed out after 1801 seconds waiting for clients. 1/3 clients joined."
  - "RuntimeError: Timed out initializing process group in store based barrier on rank 1"
  - "torch.distributed.DistNetworkError: The client socket has timed out after 600000ms while trying to connect to (n1, 29500)."
  - "torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError"
store-timeout: ["torch.distributed.DistStoreError: wait timeout after 600000ms, keys: /default_pg/0//cuda//0", "RuntimeError: Socket Timeout"]
nccl-peer-lost:
  - "NCCL error: remote process exited or there was a network error, NCCL version 2.14.3"
  - "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely."
  - "n1:12:13 [0] NCCL WARN socketProgress: Connection closed by remote peer n2<4711>"
cannot-connect:
  - "n1:12:13 [0] NCCL WARN socketStartConnect: Connect to 192.0.2.2<4711> failed : Software caused connection abort"
  - "RuntimeError: Gloo connectFullMesh failed with [gloo/transport/tcp/pair.cc:144] no error"
  - "socketPollConnect: connect returned Connection refused"
  - "Socket recv failed while polling for opId=0x7f"
step-io: ["srun: error: step_launch_notify_io_failure: aborting, io error with slurmstepd on node 1", "srun: error: Cannot communicate with node 1.  Aborting job."]
nccl-failed:
  - "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system error (run with NCCL_DEBUG=INFO for details)"
  - "ncclUnhandledCudaError: Call to CUDA function failed."
  - "RuntimeError: NCCL communicator was aborted on rank 3."
store-lost:
  - '[PG ID 0 PG GUID 0 Rank 7] Failed to check the "should dump" flag on TCPStore, (maybe TCPStore server has shut down too early), with error: Broken pipe'
  - "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes. Connection was likely closed."
  - "torch.distributed.elastic.rendezvous.api.RendezvousConnectionError: The connection to the C10d store has failed."
  - "[PG ID 0 PG GUID 0(default_pg) Rank 1] Observed flight recorder dump signal from another rank via TCPStore."
peer-lost:
  - "RuntimeError: [gloo/transport/tcp/pair.cc:598] Connection closed by peer [192.0.2.2]:28048"
  - "RuntimeError: [gloo/transport/tcp/pair.cc:525] Read error [192.0.2.2]:28048: Connection timed out"
  - "BrokenPipeError: [Errno 32] Broken pipe"
launch-failed:
  - "srun: error: Application launch failed: Invalid job credential"
  - "srun: error: Unable to create step for job 7: Job/step already completing or completed"
  - "srun: error: Slurm job 7 has expired"
  - "srun: error: Task launch for StepId=7.0 failed on node n1: Job credential expired"
  - "srun: StepId=7.0 aborted before step completely launched."
  - "srun: error: timeout waiting for task launch, started 4 of 8 tasks"
command-missing:
  - "slurm_script: line 9: torchrun: command not found"
  - "train.sh: 1: srun: not found"
  - "/var/spool/slurmd/job7/slurm_script: 9: module: not found"
exit-not-found: ["srun: error: n1: tasks 0-3: Exited with exit code 127"]
terminated: ["srun: error: n1: tasks 0,2-3: Terminated"]
task-exit:
  - "srun: error: n1: task 0: Exited with exit code 1"
  - "  exitcode  : 1 (pid: 12)"
  - "failed (exitcode: 1) local_rank: 0 (pid: 13) of binary: python"
  - "['python', 'train.py'] exits with return code = 1"
  - "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:"
  - "MPI_ABORT was invoked on rank 3 in communicator MPI_COMM_WORLD"
  - "mpirun detected that one or more processes exited with non-zero status, thus causing"
  - "*** An error occurred in MPI_Allreduce"
  - "[INFO] [launch.py:319:sigkill_handler] Killing subprocess 12"
  - "[rank: 3] Child process with PID 170 terminated with code 1."
  - "subprocess.CalledProcessError: Command '['/a/bin/python', '-u', 'train.py']' returned non-zero exit status 1."
  - "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES"
signalled:
  - "torch.distributed.elastic.multiprocessing.api.SignalException: Process 12 got signal: 15"
  - "Received Signals.SIGTERM death signal, shutting down workers"
  - "KeyboardInterrupt"
  - "RuntimeError: DataLoader worker (pid 12) is killed by signal: Terminated."
step-cancelled:
  - "[2026-01-01T00:00:00.000] error: *** STEP 1001.0 ON node001 CANCELLED AT 2026-01-01T00:00:00 DUE TO TASK FAILURE ***"
  - "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***"
  - "srun: launch/slurm: _step_signal: Terminating StepId=7.0"
batch-script-lost: ["slurmstepd: error: execve(): /var/spool/slurmd/job00007/slurm_script: No such file or directory"]
prolog:
  - "srun: error: Prolog hung on node n2"
  - "slurmstepd: error: TaskProlog failed status=1"
  - "srun: error: Unable to create step for job 7: Job prolog failed"
nccl-topology:
  - "n1:12:13 [0] graph/topo.h:230 NCCL WARN Could not find NET with id 0"
  - "NCCL WARN XML Topology has wrong version 2, 1 needed"
  - "NCCL WARN XML Import Channel : dev 3 not found."
  - "NCCL WARN XML Parse : Unexpected EOF"
nccl-variable:
  - "NCCL WARN Invalid NCCL_COMM_ID, please use format: <ipv4>:<port>"
  - "NCCL WARN no device found matching ib9, verify NCCL_OOB_NET_IFNAME"
attention-backend:
  - "ValueError: No dot product attention backend is available for the provided inputs."
  - "RuntimeError: No available kernel. Aborting execution."
precision-unsupported:
  - "AssertionError: Device compute capability 8.9 or higher required for FP8 execution."
  - "RuntimeError: BF16 support requires a GPU with compute capability 8.0 or higher."
  - "RuntimeError: FlashAttention only supports Ampere GPUs or newer."
transformer-engine-install:
  - "AssertionError: Transformer Engine package version mismatch. Found transformer_engine_torch v2.1"
  - "RuntimeError: Found empty `transformer-engine` meta package installed."
  - "RuntimeError: cudnn shared object not found."
download-refused:
  - "OSError: You are trying to access a gated repo."
  - "huggingface_hub.errors.GatedRepoError: 401 Client Error."
  - "huggingface_hub.errors.RepositoryNotFoundError: 404 Client Error."
  - "huggingface_hub.errors.HFValidationError: Repo id must be in the form 'repo_name'"
download-failed:
  - "OSError: We couldn't connect to 'https://huggingface.co' to load the files"
  - "huggingface_hub.errors.LocalEntryNotFoundError: An error happened"
  - "huggingface_hub.errors.OfflineModeIsEnabled: Cannot reach https://huggingface.co"
  - "requests.exceptions.ConnectionError: HTTPSConnectionPool(host='example.org', port=443): Max retries exceeded"
  - "httpx.ConnectError: [Errno 101] Network is unreachable"
  - "urllib.error.URLError: <urlopen error [Errno -2] Name or service not known>"
  - "ConnectionError: Couldn't reach 'org/data' on the Hub"
mpi-plugin:
  - "srun: error: Invalid MPI type 'pmix', --mpi=list for acceptable types"
  - "srun: error: MPI: Cannot create context for mpi/pmix"
  - "srun: error: mpi/pmix_v4: init: pmi/pmix: can not load PMIx library"
  - "but OMPI was not built with SLURM's PMI support and therefore cannot"
mpi-slots:
  - "There are not enough slots available in the system to satisfy the 8"
  - "mpirun has detected an attempt to run as root."
  - "mpirun was unable to find the specified executable file, and therefore"
  - "No components were able to be opened in the pml framework."
mpi-start:
  - "*** An error occurred in MPI_Init_thread"
  - "It looks like MPI_INIT failed for some reason; your parallel process is"
  - "Fatal error in PMPI_Init_thread: Other MPI error, error stack:"
  - "slurmstepd: error: mpi/pmix: ERROR: pmixp_stepd_init() failed"
  - "slurmstepd: error: mpi/pmix: ERROR: PMIx_server_init failed with error -2"
container-gpu: ["slurmstepd: error: pyxis:     nvidia-container-cli: initialization error: nvml error: driver not loaded"]
image-download:
  - "slurmstepd: error: pyxis:     curl: (6) Could not resolve host: example.org"
  - "slurmstepd: error: pyxis:     [ERROR] URL https://example.org/v2/a returned error code: 429 Too Many Requests"
pyxis-refusal:
  - "slurmstepd: error: pyxis:     enroot-switchroot: failed to execute: /bin/bash: No such file or directory"
  - "slurmstepd: error: pyxis:     enroot-mount: failed to mount: /data at /run/a/data: No such file or directory"
  - "slurmstepd: error: pyxis:     [ERROR] No such file or directory: /a/b.sqsh"
  - "srun: error: pyxis: --container-mounts: invalid format: a:b:c:d"
  - "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=12.8"
  - "srun: unrecognized option '--container-image=a.sqsh'"
  - "slurmstepd: error: pyxis:     mkdir: cannot create directory '/run/enroot': Permission denied"
settings-refused: ["AssertionError: no samples left to consume: 1000, 1000"]
program-mistake:
  - "TypeError: Trainer.__init__() got an unexpected keyword argument 'tokenizer'"
  - "AttributeError: module 'numpy' has no attribute 'float'"
  - "NameError: name 'amp_C' is not defined"
bus-error:
  - "srun: error: n2: task 4: Bus error (core dumped)"
  - "  exitcode  : -7 (pid: 12)"
  - "failed (exitcode: -7) local_rank: 0 (pid: 13) of binary: python"
  - "['python', 'train.py'] exits with return code = -7"
  - "process 1 terminated with signal SIGBUS"
  - "slurm_script: line 9:  1234 Bus error               python train.py"
  - "Fatal Python error: Bus error"
  - "[n1:12 :0:13] Caught signal 7 (Bus error: nonexistent physical address)"
  - "mpirun noticed that process rank 3 with PID 0 on node n2 exited on signal 7 (Bus error)."
  - "[n1:12] Signal: Bus error (7)"
  - "Bus error (core dumped)"
  - "subprocess.CalledProcessError: Command '['python']' died with <Signals.SIGBUS: 7>."
nccl-misused:
  - "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, invalid usage (run with NCCL_DEBUG=WARN for details)"
  - "ncclInvalidUsage: This usually reflects invalid usage of NCCL library."
task-not-started:
  - "srun: error: task 0 launch failed: Unspecified error"
  - "slurmstepd: error: spank: required plugin spank_pyxis.so: task_init() failed with rc=-1"
launcher-error:
  - "srun: error: Munge encode failed: Failed to access \"/run/munge/munge.socket.2\""
  - "sbatch: error: Batch job submission failed: Unspecified error"
  - "FATAL:   while extracting a.sif: root filesystem extraction failed"
  - "salloc: error: Job allocation 7 has been revoked"
finished:
  - "[after training is done] datetime: 2026-01-01 00:00:00"
  - "[exiting program at iteration 100] datetime: 2026-01-01 00:00:00"
  - "[titan] 2026-01-01 00:00:00,000 - root - INFO - Training completed"
  - "{'train_runtime': 12.5, 'train_samples_per_second': 3.2}"
  - "`Trainer.fit` stopped: `max_steps=100` reached."
  - "Training completed. Do not forget to share your model on huggingface.co/models =)"
nccl-warning: ["n1:12:13 [0] NCCL WARN Cuda failure 'operation not supported'"]
enroot-error: ["slurmstepd: error: pyxis:     enroot-nsenter: failed to join user namespace: Invalid argument"]
cpp-exception: ["  what():  vector::_M_range_check"]
some-error:
  - "2026-01-01 ERROR no such luck"
  - "train: error: no such luck"
  - "FATAL no such luck"
  - "CRITICAL no such luck"
  - "python: a.c:1: f: Assertion `x' failed."
bare-exception:
  - "ValueError: no such luck"
  - "AssertionError"
  - "Exception: no such luck"
slurm-settings:
  - "srun: error: s_p_parse_file: unable to status file /etc/slurm/slurm.conf: No such file or directory"
  - "srun: fatal: Unable to process configuration file"
  - "srun: unrecognized option '--gpus-per-tusk=1'"
mpi-daemon-lost:
  - "ORTE has lost communication with a remote daemon."
  - "PRTE has lost communication with a remote daemon."
  - "An ORTE daemon has unexpectedly failed after launch and before"
  - "At least one pair of MPI processes are unable to reach each other for"
kernel-unsupported:
  - "RuntimeError: fused_attn.cu:227 in function operator(): cuDNN Error: [cudnn_frontend] Error: No execution plans built successfully."
  - "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-contiguous input."
  - "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasGemmEx`"
  - "RuntimeError: cuBLAS Error: the requested functionality is not supported"
  - "RuntimeError: Unable to find suitable cuBLAS GEMM algorithm"
  - "RuntimeError: cuDNN version incompatibility: PyTorch was compiled against (9, 1, 0)"
  - "triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 131072"
extension-build:
  - "ninja: build stopped: subcommand failed."
  - "RuntimeError: Error building extension 'fused_adam'"
  - "deepspeed.ops.op_builder.builder.CUDAMismatchException: Installed CUDA version 11.8 does not match"
  - "deepspeed.ops.op_builder.builder.MissingCUDAException: CUDA_HOME does not exist"
shared-kernel-cache: ["FileNotFoundError: [Errno 2] No such file or directory: '/home/a/.triton/cache/ab/k.ttir.tmp.pid_1'"]
ofi-settings: ["n1:12:13 [0] NCCL WARN NET/OFI Unable to register memory (type = 2) for device 4. RC: -22, Error: Invalid argument"]
ofi-setup: ["n1:12:13 [0] NCCL WARN NET/OFI Couldn't enable endpoint. RC: -12, ERROR: Cannot allocate memory"]
weights-only: ["_pickle.UnpicklingError: Weights only load failed. This file can still be loaded"]
tensor-mistake:
  - "RuntimeError: mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)"
  - "RuntimeError: element 0 of tensors does not require grad and does not have a grad_fn"
  - "RuntimeError: \"addmm_impl_cpu_\" not implemented for 'Half'"
  - "NotImplementedError: Cannot copy out of meta tensor; no data!"
  - "ValueError: Attempting to unscale FP16 gradients."
credentials:
  - "wandb.errors.UsageError: api_key not configured (no-tty)."
  - "botocore.exceptions.NoCredentialsError: Unable to locate credentials"
service-failed:
  - "botocore.exceptions.ReadTimeoutError: Read timeout on endpoint URL"
  - "huggingface_hub.errors.HfHubHTTPError: 502 Server Error: Bad Gateway"
  - "wandb.errors.CommError: Run initialization has timed out after 90.0 sec."
  - "requests.exceptions.ChunkedEncodingError: Connection broken"
too-many-processes:
  - "RuntimeError: can't start new thread"
  - "BlockingIOError: [Errno 11] Resource temporarily unavailable"
  - "libgomp: Thread creation failed: Resource temporarily unavailable"
file-lock:
  - "OSError: [Errno 37] No locks available"
  - "FileNotFoundError: [Errno 2] No such file or directory: '/data/a.lock'"
  - "NotImplementedError: FileSystem does not appear to support flock; use SoftFileLock instead"
token-file-unreadable:
  - "AssertionError: Index file doesn't match expected format."
  - "ValueError: offset must be non-negative and no greater than buffer length (12)"
requirement-broken:
  - "AssertionError: Context parallelism requires the fused attention backend"
  - "ValueError: Cannot use sequence parallelism without tensor parallelism"
environment-setup:
  - "Lmod has detected the following error:  The following module(s) are unknown: \"cuda/9\""
  - "ModuleCmd_Load.c(213):ERROR:105: Unable to locate a modulefile for 'conda'"
  - "ERROR: Unable to locate a modulefile for 'cuda'"
  - "CondaError: Run 'conda init' before 'conda activate'"
  - "CommandNotFoundError: Your shell has not been properly configured to use 'conda activate'."
  - "EnvironmentNameNotFound: Could not find conda environment: train"
shell-error: ["slurm_script: line 9: ./train.sh: Permission denied"]
