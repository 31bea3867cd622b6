# Short reconstructions of public logs around their error lines, with hosts and paths replaced. The right answers are
# model-labelled from each thread. `right` is [cause, restart, culprits...], or null for a job that did not fail.
# Where a thread leaves the cause or the restart open, `right` holds one of the answers that fit it.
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
pyxis-no-runtime-dir:
  source: https://github.com/NVIDIA/pyxis/issues/12
  right: [config, false]
  log: |2
    slurmstepd: pyxis: importing docker image ...
    slurmstepd: error: pyxis: child 12004 failed with error code: 1
    slurmstepd: error: pyxis: failed to import docker image
    slurmstepd: error: pyxis: printing contents of log file ...
    slurmstepd: error: pyxis:     mkdir: cannot create directory '/run/enroot': Permission denied
    slurmstepd: pyxis: could not remove squashfs: No such file or directory
    slurmstepd: error: spank: required plugin spank_pyxis.so: task_init_privileged() failed with rc=-1
    slurmstepd: error: spank_task_init_privileged failed
    slurmstepd: error: write to unblock task 0 failed: Broken pipe
    srun: error: n1: task 0: Exited with exit code 1
srun-inside-container:
  source: https://github.com/NVIDIA/pyxis/issues/107
  right: [network, true]
  log: |2
    pyxis: imported docker image: docker://org/openmpi:230130
    srun: error: slurm_receive_msgs: [[n1.example.org]:6818] failed: Socket timed out on send/recv operation
    srun: error: Task launch for StepId=96.0 failed on node n2: No such process
    srun: error: Task launch for StepId=96.0 failed on node n3: No such process
    srun: error: Task launch for StepId=96.0 failed on node n1: Socket timed out on send/recv operation
    srun: error: Application launch failed: Socket timed out on send/recv operation
    srun: Job step aborted
no-slurm-conf:
  source: https://github.com/NVIDIA/Megatron-LM/issues/172
  right: [config, false]
  log: |2
    srun: error: s_p_parse_file: unable to status file /etc/slurm-llnl/slurm.conf: No such file or directory, retrying in 1sec up to 60sec
nccl-bad-infiniband:
  source: https://github.com/NVIDIA/nccl/issues/2076
  right: [network, true]
  log: |2
    torch.distributed.DistBackendError: NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.hpp:268, remote process exited or there was a network error, NCCL version 2.21.5
    ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.
    Last error:
    socketProgressOpt: Call to recv from 192.0.2.2<33759> failed : Connection reset by peer
megatron-no-seq-length:
  source: https://github.com/NVIDIA/Megatron-LM/pull/116
  right: [config, false]
  log: |2
    AssertionError
    Traceback (most recent call last):
      File "pretrain_bert.py", line 146, in <module>
        pretrain(train_valid_test_datasets_provider, model_provider, forward_step,
      File "/opt/megatron/global_vars.py", line 98, in _parse_args
        _GLOBAL_ARGS = parse_args(extra_args_provider=extra_args_provider,
      File "/opt/megatron/arguments.py", line 213, in parse_args
        assert args.encoder_seq_length is not None
accelerate-old-config:
  source: https://github.com/pacman100/accelerate-megatron-test/issues/1
  right: [config, false]
  log: |2
    Traceback (most recent call last):
      File "/opt/env/bin/accelerate", line 8, in <module>
        sys.exit(main())
      File "/opt/env/accelerate/commands/config/config_args.py", line 117, in from_yaml_file
        return cls(**config_dict)
    TypeError: __init__() got an unexpected keyword argument 'gpu_ids'
io-error-behind-progress-bar:
  source: https://github.com/Mikubill/naifu/issues/35
  right: [storage, true]
  log: |2
    Epoch 0:  16%|█▌        | 7395/45743 [13:13:43<68:36:00,  6.44s/it, train_loss: 0.084, avg_loss: 0.080][rank3]: Traceback (most recent call last):
    [rank3]:   File "/opt/run/trainer.py", line 58, in <module>
    [rank3]:     main()
    [rank3]:   File "/usr/lib/python3.10/os.py", line 225, in makedirs
    [rank3]:     mkdir(name, mode)
    [rank3]: OSError: [Errno 5] Input/output error: '/app/out'
    [rank: 3] Child process with PID 170 terminated with code 1.
tensorflow-diverged:
  source: https://github.com/NVIDIA/DeepLearningExamples/issues/529
  right: [numerics, true]
  log: |2
    Skipping time record for  2505  due to checkpoint-saving/warmup overhead
    ERROR:tensorflow:Model diverged with loss = NaN.
    E0526 15:34:12.011717 140569525946176 basic_session_run_hooks.py:760] Model diverged with loss = NaN.
loss-nan-goes-on:
  source: https://github.com/DLLXW/baby-llama2-chinese/issues/17
  right: [numerics, true]
  log: |2
    [2023-08-30 16:26:16,924][pretrain.py][INFO] Epoch:[0/2](6000/293491) loss:4.294 lr:0.0000991 epoch_Time:1053.0min:
    [2023-08-30 16:29:49,699][pretrain.py][INFO] Epoch:[0/2](7000/293491) loss:nan lr:0.0000987 epoch_Time:1044.0min:
    [2023-08-30 16:33:33,730][pretrain.py][INFO] Epoch:[0/2](8000/293491) loss:nan lr:0.0000983 epoch_Time:1043.0min:
    [2023-08-30 16:37:10,391][pretrain.py][INFO] Epoch:[0/2](9000/293491) loss:nan lr:0.0000977 epoch_Time:1039.0min:
fp16-overflow-healthy:
  source: https://github.com/mmendiet/GFM/issues/7
  right: null
  log: |2
    [2024-01-24 14:54:19 pretrain](main.py 224): INFO Train: [10/100][800/1148] eta 0:05:57 lr 0.000049 loss -0.6804 (-0.6620)     grad_norm 0.5012 (0.7538)
    Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to 262144.0
    [2024-01-24 14:56:02 pretrain](main.py 224): INFO Train: [10/100][900/1148] eta 0:04:14 lr 0.000049 loss -0.6462 (-0.6619)     grad_norm 0.4569 (inf)
    [2024-01-24 14:57:42 pretrain](main.py 224): INFO Train: [10/100][1000/1148] eta 0:02:31 lr 0.000049 loss -0.7272 (-0.6625)     grad_norm 0.5404 (inf)
    [2024-01-24 14:59:23 pretrain](main.py 224): INFO Train: [10/100][1100/1148] eta 0:00:49 lr 0.000049 loss -0.6921 (-0.6626)     grad_norm 0.5038 (inf)
nccl-service-thread-healthy:
  source: https://github.com/NVIDIA/nccl/issues/851
  right: null
  log: |2
    Train Epoch: 5 [14400/246000 (94%)] Loss: 0.000000000000000
    end: 05:19:29.147170
    n1:39:302 [0] NCCL INFO [Service thread] Connection closed by localRank -1

    n1:39:302 [0] proxy.cc:1111 NCCL WARN [Service thread] Unknown command 66326 from localRank -1
slurm-swap-notice-healthy:
  source: https://github.com/galaxyproject/galaxy/issues/2359
  right: null
  log: |2
    slurmstepd: error: Exceeded step memory limit at some point. Step may have been partially swapped out to disk.
step-creation-retries-healthy:
  source: https://github.com/fractal-analytics-platform/fractal-server/issues/2835
  right: null
  log: |2
    srun: Job 7 step creation temporarily disabled, retrying (Requested nodes are busy)
    srun: Job 7 step creation still disabled, retrying (Requested nodes are busy)
    srun: Step created for StepId=7.1
orte-daemon-lost:
  source: https://github.com/openpmix/openpmix/issues/2031
  right: [network, true]
  log: |2
     ORTE has lost communication with a remote daemon.

      HNP daemon   : [[53923,0],0] on node n1
      Remote daemon: [[53923,0],14] on node n2

    This is usually due to either a failure of the TCP network
mpi-no-pml:
  source: https://github.com/open-mpi/ompi/issues/11669
  right: [config, false]
  log: |2
    No components were able to be opened in the pml framework.

      Host:      n1
      Framework: pml
    [n1:1724353] PML ucx cannot be selected
ucx-abort-in-mpi-init:
  source: https://github.com/NVIDIA/deepops/issues/942
  right: [unknown, true]
  log: |2
    15  /opt/hpcx/ompi/lib/libmpi.so.40(MPI_Init+0x73) [0x7f38cc3611b3]
    =================================
    [n1:193313] *** Process received signal ***
    [n1:193313] Signal: Aborted (6)
    [n1:193313] Signal code:  (-6)
cudnn-fp8-strides:
  source: https://github.com/mlcommons/training_results_v4.0/issues/6
  right: [config, false]
  log: |2
    output_tensors = tex.fused_attn_fwd(
    4: [rank4]: RuntimeError: /opt/transformer_engine/common/fused_attn/fused_attn_fp8.cu:2066 in function operator(): cuDNN Error: Tensor 'sdpa_fp8::Amax_O' strides not set.. For more information, enable cuDNN error logging by settin
cudnn-no-plan:
  source: https://github.com/NVIDIA/TransformerEngine/issues/651
  right: [config, false]
  log: |2
    RuntimeErrorRuntimeError: RuntimeError/opt/transformer_engine/common/fused_attn/fused_attn_f16_arbitrary_seqlen.cu:227 in function operator(): cuDNN Error: [cudnn_frontend] Error: No execution plans built successfully.. For more i
ninja-link-fails:
  source: https://github.com/deepspeedai/DeepSpeed/issues/6567
  right: [config, false]
  log: |2
    collect2: error: ld returned 1 exit status
    ninja: build stopped: subcommand failed.
    Traceback (most recent call last):
      File "/opt/env/torch/utils/cpp_extension.py", line 2105, in _run_ninja_build
        subprocess.run(
      File "/opt/env/subprocess.py", line 528, in run
        raise CalledProcessError(retcode, process.args,
    subprocess.CalledProcessError: Command '['ninja', '-v']' returned non-zero exit status 1.
triton-cache-race:
  source: https://github.com/triton-lang/triton/issues/2688
  right: [storage, true]
  log: |2
    Traceback (most recent call last):
    File "/opt/env/triton/runtime/cache.py", line 109, in put
      os.replace(temp_path, filepath)
    FileNotFoundError: [Errno 2] No such file or directory: '/home/u/.triton/cache/cff6/_rms_norm.ttir.tmp.pid_15735_304289' -> '/home/u/.triton/cache/cff6/_rms_norm.ttir'
deepspeed-kills-the-rest:
  source: https://github.com/2U1/Qwen-VL-Series-Finetune/issues/135
  right: [unknown, true]
  log: |2
    [2025-06-02 20:51:24,182] [INFO] [launch.py:319:sigkill_handler] Killing subprocess 410126
    [2025-06-02 20:51:24,184] [INFO] [launch.py:319:sigkill_handler] Killing subprocess 410127
ofi-address-vector:
  source: https://github.com/aws/aws-ofi-nccl/issues/24
  right: [config, false]
  log: |2
    [1,31]<stdout>:n1:8800:9549 [7] NCCL INFO NET/OFI No NIC info for dev 0
    [1,31]<stdout>:n1:8800:9549 [7] NCCL INFO include/net.h:24 -> 2
    [1,23]<stdout>:
    [1,23]<stdout>:n2:72593:73427 [7] create_nccl_ofi_component:459 NCCL WARN NET/OFI Couldn't open AV. RC: -22, ERROR: Invalid argument
ofi-memory-registration:
  source: https://github.com/awslabs/awsome-distributed-ai/issues/203
  right: [config, false]
  log: |2
    register_rail_mr_buffer:617 NCCL WARN NET/OFI Unable to register memory (type = 2) for device 4. RC: -22, Error: Invalid argument
weights-only:
  source: https://github.com/nanoporetech/remora/issues/226
  right: [config, false]
  log: |2
    UnpicklingError: Weights only load failed. This file can still be loaded, to do so you have two options, do those steps only if you trust the source of the checkpoint.
    WeightsUnpickler error: Unsupported global: GLOBAL numpy.core.multiarray._reconstruct was not an allowed global by default.
checkpoint-missing-key:
  source: https://github.com/pytorch/torchtitan/issues/961
  right: [config, false]
  log: |2
    [rank0]:[rank0]: RuntimeError: Missing key in checkpoint state_dict: model.layers.0.attention.wq.weight.
shell-reports-abort:
  source: https://github.com/Lightning-AI/pytorch-lightning/issues/20434
  right: [unknown, true]
  log: |2
    /opt/run/pretrain.sh: line 184: 2324239 Aborted                 (core dumped) litgpt pretrain $model_name --resume
dash-no-srun:
  source: https://github.com/zhiyuanyou/SAFECount/issues/16
  right: [config, false]
  log: |2
    train.sh: 1: srun: not found
no-slurm-variable:
  source: https://github.com/duanyiqun/Auto-ReID-Fast/issues/3
  right: [config, false]
  log: |2
    raise KeyError(key) from None
    KeyError: 'SLURM_PROCID'
sequence-not-divisible:
  source: https://github.com/verl-project/verl/issues/3296
  right: [config, false]
  log: |2
      File "/opt/env/megatron/core/pipeline_parallel/schedules.py", line 289, in forward_step
        output_tensor, loss_func = forward_step_func(data_iterator, model)
    AssertionError: First dimension of the tensor should be divisible by tensor parallel size
token-out-of-range:
  source: https://github.com/NVIDIA/Megatron-LM/issues/1038
  right: [config, false]
  log: |2
    /opt/pytorch/aten/src/ATen/native/cuda/Indexing.cu:1284: indexSelectLargeIndex: block: [37,0,0], thread: [92,0,0] Assertion `srcIndex < srcSelectDimSize` failed.
    [rank0]: Traceback (most recent call last):
    [rank0]:   File "/opt/run/train.py", line 154, in <module>
moe-needs-sequence-parallel:
  source: https://github.com/ROCm/Megatron-LM/pull/85
  right: [config, false]
  log: |2
      File "/opt/megatron/training/arguments.py", line 714, in validate_args
        assert args.sequence_parallel, \
    AssertionError: When using MoE and tensor parallelism, sequence parallelism must be used.
tcp-fallback-healthy:
  source: https://github.com/NVIDIA/nccl/issues/451
  right: null
  log: |2
    misc/ibvwrap.cc:212 NCCL WARN Call to ibv_open_device failed
    transport/net_ib.cc:148 NCCL WARN NET/IB : Unable to open device mlx5_bond_0
    NCCL INFO NET/IB : No device found.
    NCCL INFO NET/Socket : Using [0]bond0:192.0.2.2<0>
    NCCL INFO Using network Socket
nccl-socket-recv:
  source: https://github.com/NVIDIA/nccl/issues/952
  right: [network, true]
  log: |2
    Traceback (most recent call last):
      File "/opt/run/pretrain_gpt.py", line 119, in <module>
        pretrain(train_valid_test_datasets_provider,
    torch.distributed.DistBackendError: NCCL error in: /opt/pytorch/torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp:1182, internal error - please report this issue to the NCCL developers, NCCL version 2.18.3
    ncclInternalError: Internal check failed.
    Last error:
    Socket recv failed while polling for opId=0x7ffea68e01c0
queue-pair-no-device:
  source: https://github.com/NVIDIA/nccl/issues/551
  right: [network, true]
  log: |2
    n2:10770:10794 [0] misc/ibvwrap.cu:284 NCCL WARN Call to ibv_modify_qp failed with error No such device
    n2:10770:10794 [0] NCCL INFO transport/net_ib.cu:382 -> 2
    n2: Test NCCL failure common.cu:788 'unhandled system error'
destructor-healthy:
  source: https://github.com/deepfakes/faceswap/issues/699
  right: null
  log: |2
    04/07/2019 11:39:53 INFO     saved models
    Exception ignored in: <bound method BaseSession.__del__ of <tensorflow.python.client.session.Session object at 0x7fbb0005b9b0>>
    Traceback (most recent call last):
      File "/opt/env/tensorflow/python/client/session.py", line 738, in __del__
    TypeError: 'NoneType' object is not callable
interleaved-destructors-healthy:
  source: https://github.com/ultralytics/yolov5/issues/7339
  right: null
  log: |2
    Results saved to runs/train/exp4
    Exception ignored in: <function StorageWeakRef.__del__ at 0x000001C46038A9D0>
    Traceback (most recent call last):
    Exception ignored in: <function StorageWeakRef.__del__ at 0x00000189E5A699D0>
      File "/opt/env/torch/multiprocessing/reductions.py", line 36, in __del__
    Traceback (most recent call last):
      File "/opt/env/torch/storage.py", line 520, in _free_weak_ref
      File "/opt/env/torch/multiprocessing/reductions.py", line 36, in __del__
    AttributeError: 'NoneType' object has no attribute '_free_weak_ref'
missing-attribute-then-destructors:
  source: https://github.com/ultralytics/yolov5/issues/7127
  right: [config, false]
  log: |2
    Traceback (most recent call last):
      File "train.py", line 647, in <module>
        main(opt)
    AttributeError: 'Callbacks' object has no attribute 'stop_training'
    Exception ignored in: <function StorageWeakRef.__del__ at 0x00000196E83EAD30>
    Traceback (most recent call last):
      File "/opt/env/torch/multiprocessing/reductions.py", line 36, in __del__
    AttributeError: 'NoneType' object has no attribute '_free_weak_ref'
prolog-failure:
  source: https://github.com/AMDResearch/hpcfund/issues/69
  right: [hardware, true, n1]
  log: |2
    salloc: Prolog failure on node n1
    salloc: Job allocation 7 has been revoked.
    salloc: error: Job allocation 7 has been revoked
index-of-another-format:
  source: https://github.com/EleutherAI/gpt-neox/issues/1329
  right: [config, false]
  log: |2
    AssertionError: Index file doesn't match expected format. Make sure that --dataset-impl is configured properly.
requeued:
  source: https://github.com/facebookincubator/submitit/issues/1708
  right: [preempted, true]
  log: |2
    submitit WARNING (2022-08-12 02:06:11,453) - Caught signal SIGUSR2 on n1: this job is preempted.
    slurmstepd: error: *** JOB 608 ON n1 CANCELLED AT 2022-08-12T02:06:12 DUE TO JOB REQUEUE ***
    slurmstepd: error: *** STEP 608.0 ON n1 CANCELLED AT 2022-08-12T02:06:12 DUE TO JOB REQUEUE ***
    slurmstepd: error: Failed to send MESSAGE_TASK_EXIT: Connection refused
    srun: error: n1: tasks 2-3: Exited with exit code 1
time-limit-steps-go-on:
  source: https://github.com/Lightning-AI/pytorch-lightning/issues/20542
  right: [time-limit, true]
  log: |2
    slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2025-01-10T15:27:25 DUE TO TIME LIMIT ***
    srun: Job step aborted: Waiting up to 32 seconds for job step to finish.
    [rank: 0] Received SIGTERM: 15
    Epoch 10:  93%| 18626/20000 [5:43:21<25:19,  0.90it/s, train_loss=3.970]
    Epoch 10:  93%| 18627/20000 [5:43:23<25:18,  0.90it/s, train_loss=3.970]
barrier-after-preemption:
  source: https://github.com/facebookincubator/submitit/issues/1613
  right: [preempted, true]
  log: |2
    slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2021-03-15T17:50:23 ***
    slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2021-03-15T18:00:46 DUE TO PREEMPTION ***
    submitit ERROR (2021-03-15 18:45:40,210) - Submitted job triggered an exception
    Traceback (most recent call last):
      File "/opt/env/runpy.py", line 193, in _run_module_as_main
        "__main__", mod_spec)
    RuntimeError: Timed out initializing process group in store based barrier on rank: 0, for key: store_based_barrier_key:1 (world_size=8, worker_count=16, timeout=0:30:00)
conda-not-initialised:
  source: https://github.com/marbits-icm/marbits-public/issues/78
  right: [config, false]
  log: |2
    CondaError: Run 'conda init' before 'conda activate'
no-modulefile:
  source: https://github.com/ai4d-iasc/trixie/issues/17
  right: [config, false]
  log: |2
    ModuleCmd_Load.c(213):ERROR:105: Unable to locate a modulefile for 'conda'
    srun: job 7 queued and waiting for resources
jax-device-ordinal:
  source: https://github.com/jax-ml/jax/issues/23452
  right: [config, false]
  log: |2
    W xla/service/platform_util.cc:199] unable to create StreamExecutor for CUDA:1: CUDA_ERROR_INVALID_DEVICE: invalid device ordinal
    Traceback (most recent call last):
      File "/opt/env/jax/_src/xla_bridge.py", line 879, in backends
too-many-threads:
  source: https://github.com/jayleicn/ClipBERT/issues/41
  right: [memory, true]
  log: |2
    [1,3]<stderr>:Traceback (most recent call last):
    [1,3]<stderr>:  File "src/tasks/run.py", line 829, in <module>
    [1,3]<stderr>:BlockingIOError: [Errno 11] Resource temporarily unavailable
lock-file-race:
  source: https://github.com/webdataset/webdataset/issues/386
  right: [storage, true]
  log: |2
      File "/opt/env/wids/wids_dl.py", line 26, in __enter__
    FileNotFoundError: [Errno 2] No such file or directory: '/data/shard.tar.lock'
bin-shorter-than-index:
  source: https://github.com/open-lm-engine/lm-engine/issues/53
  right: [config, false]
  log: |2
    Traceback (most recent call last):
      File "/opt/run/iterate.py", line 47, in <module>
        main()
    ValueError: offset must be non-negative and no greater than buffer length
