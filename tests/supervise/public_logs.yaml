# Short reconstructions of public logs around their error lines, with hosts and paths replaced. The right answers are
# model-labelled from each thread. `right` is [cause, restart, culprits...], or null for a job that did not fail.
deepspeed-atexit-healthy:
  source: https://github.com/deepspeedai/DeepSpeed/issues/4060
  right: null
  log: |2
     iteration     7999/    8000 | lm loss: 2.51E+00 | loss scale: 1.0 | grad norm: 0.75 | number of skipped iterations:   0 | number of nan iterations:   0 |
     iteration     8000/    8000 | lm loss: 2.51E+00 | loss scale: 1.0 | grad norm: 0.75 | number of skipped iterations:   0 | number of nan iterations:   0 |
    [after training is done] datetime: 2025-01-01 10:00:00
    Error in atexit._run_exitfuncs:
    Traceback (most recent call last):
      File "/opt/env/deepspeed/ops/transformer/inference/triton/matmul_ext.py", line 10, in <module>
        main()
    FileNotFoundError: [Errno 2] No such file or directory: '/home/u/.triton/autotune/Fp16Matmul_4d_kernel.pickle'
nfs-finalizer-healthy:
  source: https://github.com/pytorch/pytorch/issues/143471
  right: null
  log: |2
     iteration     7999/    8000 | lm loss: 2.51E+00 | loss scale: 1.0 | grad norm: 0.75 | number of skipped iterations:   0 | number of nan iterations:   0 |
     iteration     8000/    8000 | lm loss: 2.51E+00 | loss scale: 1.0 | grad norm: 0.75 | number of skipped iterations:   0 | number of nan iterations:   0 |
    [after training is done] datetime: 2025-01-01 10:00:00
    Traceback (most recent call last):
      File "/usr/lib64/python3.9/multiprocessing/util.py", line 10, in _run_finalizers
        finalizer()
        os.unlink(entry.name, dir_fd=topfd)
    OSError: [Errno 16] Device or resource busy: '.nfs8b2479d03841bd4400015e16'
ecc-culprit:
  source: https://github.com/bigscience-workshop/bigscience/blob/master/train/tr1-13B-base/chronicles.md
  right: [hardware, true, n7]
  quotes: "uncorrectable ECC"
  log: |2
     iteration    43680/    8000 | lm loss: 2.51E+00 | loss scale: 1.0 | grad norm: 0.75 | number of skipped iterations:   0 | number of nan iterations:   0 |
    Traceback (most recent call last):
      File "/opt/run/train.py", line 10, in <module>
        main()
    RuntimeError: transform: failed to synchronize: cudaErrorECCUncorrectable: uncorrectable ECC error encountered
    terminate called after throwing an instance of 'c10::Error'
      what():  CUDA error: uncorrectable ECC error encountered
    srun: error: n7: task 6: Exited with exit code 1
    srun: Terminating job step 7.0
    slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2021-08-12T13:00:00 ***
    srun: error: n1: task 0: Terminated
    srun: error: n2: task 1: Terminated
hub-offline:
  source: https://github.com/AMDResearch/hpcfund/issues/12
  right: [network, true]
  quotes: "couldn't connect"
  log: |2
    [rank0]: Traceback (most recent call last):
    [rank0]:   File "/opt/run/train.py", line 10, in <module>
    [rank0]:     main()
    [rank0]: OSError: We couldn't connect to 'https://huggingface.co' to load this file, couldn't find it in the cached files and it looks like org/model is not the path to a directory containing a file named config.json.
    srun: error: n1: task 0: Exited with exit code 1
megatron-nan-goes-on:
  source: https://github.com/epfLLM/Megatron-LLM/issues/33
  right: [numerics, true]
  quotes: "3385/"
  log: |2
     iteration     3384/    8000 | lm loss: 2.51E+00 | loss scale: 1.0 | grad norm: 0.75 | number of skipped iterations:   0 | number of nan iterations:   0 |
     iteration     3385/    8000 | loss scale: 1.0 | grad norm: nan | number of skipped iterations:   0 | number of nan iterations:   0 |
     iteration     3386/    8000 | loss scale: 1.0 | grad norm: nan | number of skipped iterations:   0 | number of nan iterations:   0 |
     iteration     3387/    8000 | loss scale: 1.0 | grad norm: nan | number of skipped iterations:   0 | number of nan iterations:   0 |
     iteration     3388/    8000 | loss scale: 1.0 | grad norm: nan | number of skipped iterations:   0 | number of nan iterations:   0 |
nccl-no-net-path:
  source: https://github.com/NVIDIA-NeMo/Run/issues/266
  right: [config, false]
  quotes: "Could not find NET with id 0"
  log: |2
    n1:10:20 [0] graph/search.cc:1135 NCCL WARN Could not find a path for pattern 1, falling back to simple order
    n1:10:20 [0] graph/topo.h:230 NCCL WARN Could not find NET with id 0
    n2:10:20 [0] graph/search.cc:1135 NCCL WARN Could not find a path for pattern 1, falling back to simple order
    n2:10:20 [0] graph/topo.h:230 NCCL WARN Could not find NET with id 0
    [rank0]: Traceback (most recent call last):
    [rank0]:   File "/opt/run/train.py", line 10, in <module>
    [rank0]:     main()
    [rank0]: torch.distributed.DistBackendError: NCCL error in: /opt/pytorch/torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp:3376, internal error - please report this issue to the NCCL developers, NCCL version 2.25.1
    [rank0]: ncclInternalError: Internal check failed.
    [rank0]: Last error:
    [rank0]: Could not find NET with id 0
    srun: error: n1: task 0: Exited with exit code 1
    srun: error: n2: task 1: Exited with exit code 1
nccl-shm-sigbus:
  source: https://github.com/NVIDIA/Megatron-LM/issues/516
  right: [memory, true]
  quotes: "/dev/shm"
  log: |2
    [n1:5275 :0:5400] Caught signal 7 (Bus error: nonexistent physical address)
    ==== backtrace (tid:   5400) ====
     0 0x0000000000043090 killpg()  ???:0
     1 0x000000000008170d ncclGroupEnd()  ???:0
     2 0x0000000000008609 start_thread()  ???:0
    =================================
    E0101 10:00:05.000000 100 torch/distributed/elastic/multiprocessing/api.py:869] failed (exitcode: -7) local_rank: 0 (pid: 5275) of binary: /usr/bin/python
    Traceback (most recent call last):
      File "/usr/bin/torchrun", line 10, in <module>
        main()
    torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
    ============================================================
    train.py FAILED
    ------------------------------------------------------------
    Failures:
      <NO_OTHER_FAILURES>
    ------------------------------------------------------------
    Root Cause (first observed failure):
    [0]:
      time      : 2025-01-01_10:00:05
      host      : n1
      rank      : 0 (local_rank: 0)
      exitcode  : -7 (pid: 5275)
      error_file: <N/A>
      traceback : Signal 7 (SIGBUS) received by PID 5275
    ============================================================
pmix-launch:
  source: https://github.com/NVIDIA-NeMo/Speech/issues/14829
  right: [config, true]
  quotes: "launch failed"
  log: |2
    srun: StepId=7.0 aborted before step completely launched.
    srun: error: task 0 launch failed: Unspecified error
pyxis-start:
  source: https://github.com/NVIDIA/pyxis/issues/61
  right: [config, false]
  quotes: "failed to execute: /bin/bash"
  log: |2
    slurmstepd: error: pyxis: container start failed with error code: 1
    slurmstepd: error: pyxis: printing contents of log file ...
    slurmstepd: error: pyxis:     enroot-switchroot: failed to execute: /bin/bash: No such file or directory
    slurmstepd: error: pyxis: couldn't start container
    slurmstepd: error: spank: required plugin spank_pyxis.so: task_init() failed with rc=-1
    slurmstepd: error: Failed to invoke spank plugin stack
    srun: error: n2: task 1: Exited with exit code 1
slurm-script-missing-nfs:
  source: https://github.com/ArjunaCluster/ArjunaUsers/issues/20
  right: [hardware, true]
  quotes: "slurm_script"
  log: |2
    slurmstepd: error: execve(): /tmp/slurmd/job2997813/slurm_script: No such file or directory
te-no-attention-backend:
  source: https://github.com/NVIDIA/TransformerEngine/issues/1821
  right: [config, false]
  quotes: "No dot product attention backend"
  log: |2
    [rank0]: Traceback (most recent call last):
    [rank0]:   File "/opt/run/train.py", line 10, in <module>
    [rank0]:     main()
    [rank0]:     raise ValueError(
    [rank0]: ValueError: No dot product attention backend is available for the provided inputs. Please run with NVTE_DEBUG=1 NVTE_DEBUG_LEVEL=2 to find out the reasons for disabling all backends.
    [rank1]: Traceback (most recent call last):
    [rank1]:   File "/opt/run/train.py", line 10, in <module>
    [rank1]:     main()
    [rank1]:     raise ValueError(
    [rank1]: ValueError: No dot product attention backend is available for the provided inputs. Please run with NVTE_DEBUG=1 NVTE_DEBUG_LEVEL=2 to find out the reasons for disabling all backends.
    srun: error: n1: task 0: Exited with exit code 1
    srun: error: n2: task 1: Exited with exit code 1
