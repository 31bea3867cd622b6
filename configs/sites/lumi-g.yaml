# LUMI's AMD GPU nodes at CSC. Staffel has not run on the real machine.
source: LUMI's user guide, AI guide and training materials, and HPE's RCCL tuning guide for Slingshot, as of December 2026

# No host rule: other Cray machines call their login nodes uan01 too.
detect:
  cluster_name: lumi

# It is shared by the project, whose name is the account's.
scratch: /scratch/${oc.select:job.account,PROJECT}/$USER
needs_account: true
needs_image: true       # a ROCm image of your own; without RCCL's libfabric plugin it cannot use Slingshot

node:
  cores: 56             # of 64: the system keeps the first of every eight
  gpus: 8               # four MI250X, each of which counts as two
  gpu_model: MI250X-64GB
  gpu_vendor: amd
  memory_gib: 480       # what the job asks Slurm for, below
  disk_gb: 0            # /tmp is memory
  # Each GPU is wired to one group of eight cores, and a NUMA domain has two such groups.
  pinning:
    - {gpu: 0, cores: 49-55, numa: 3}
    - {gpu: 1, cores: 57-63, numa: 3}
    - {gpu: 2, cores: 17-23, numa: 1}
    - {gpu: 3, cores: 25-31, numa: 1}
    - {gpu: 4, cores: 1-7, numa: 0}
    - {gpu: 5, cores: 9-15, numa: 0}
    - {gpu: 6, cores: 33-39, numa: 2}
    - {gpu: 7, cores: 41-47, numa: 2}

cpu_jobs: {partition: small}   # billed to the project's CPU hours

partitions:
  standard-g: {max_nodes: 1024, max_time: 48h}
  small-g: {max_nodes: 4, max_time: 72h}
  dev-g: {max_nodes: 32, max_time: 3h}

# A project's directories are links into /pfs, so each has two names.
file_systems:
  scratch: {path: /scratch, purge_days: 90, note: LUMI may not be enforcing this yet.}
  scratch_pfs: {path: /pfs/lustrep*/scratch, purge_days: 90, note: LUMI may not be enforcing this yet.}
  flash: {path: /flash, purge_days: 30, note: LUMI may not be enforcing this yet.}
  flash_pfs: {path: /pfs/lustref1/flash, purge_days: 30, note: LUMI may not be enforcing this yet.}

network:
  fabric: slingshot
  gigabits: 800
  switch_nodes: 124
  interface: hsn0

env:
  NCCL_SOCKET_IFNAME: {value: "hsn0,hsn1,hsn2,hsn3", why: RCCL must keep to the Slingshot interfaces.}
  NCCL_NET_GDR_LEVEL: {value: 3, why: Adapters read and write the GPUs' memory directly.}
  CXI_FORK_SAFE: {value: 1, why: Memory that Slingshot uses stays valid when a rank forks.}
  CXI_FORK_SAFE_HP: {value: 1, why: The same for huge pages.}
  FI_CXI_DISABLE_CQ_HUGETLB: {value: 1, why: "No huge pages for completion queues, as in LUMI's PyTorch example."}
  # From rccl/rccl_tuning_guide.md in github.com/HewlettPackard/shs-ccl-docs. No module's values reach a container.
  # Its three FI_CXI_RDZV_ settings are left out: they select the alt_read protocol, which needs Slurm's
  # --network=disable_rdzv_get, and no source says that LUMI offers that.
  FI_MR_CACHE_MONITOR: {value: userfaultfd, why: Libfabric must notice when registered memory is remapped.}
  FI_CXI_DISABLE_HOST_REGISTER: {value: 1, why: Libfabric's own calls to ROCm could deadlock RCCL.}
  FI_CXI_DEFAULT_CQ_SIZE: {value: 131072, why: A large job overflows the default completion queue.}
  FI_CXI_DEFAULT_TX_SIZE: {value: 2048, why: A large job has many sends under way at once.}
  FI_CXI_RX_MATCH_MODE: {value: hybrid, why: Software matches messages when the adapter runs out of room.}
  HSA_FORCE_FINE_GRAIN_PCIE: {value: 1, why: Peers can reach a GPU's memory over PCIe.}
  NCCL_CROSS_NIC: {value: 1, why: "A ring may change adapters between nodes, which HPE found faster at scale."}

defaults:
  job:
    partition: standard-g
    sbatch: {mem: 480G}   # all that a healthy node has; --mem=0 would also accept one that has leaked some
  container:
    runtime: singularity
    driver: false         # LUMI advises against --rocm
