# A small model on any cluster, with the cpu image. It needs about 3 cores and 3 GiB, and has one pod of each role, so
# it stops serving while a node is drained.
model:
  hubName: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
flags:
  kv-tokens: 16384
  threads: 2
router:
  replicas: 1
  resources:
    requests: {cpu: 250m, memory: 256Mi}
prefill: &worker
  replicas: 1
  gpus: 0
  sharedMemory: 64Mi
  resources:
    requests: {cpu: 1, memory: 1Gi}
    limits: {memory: 2Gi}
decode: *worker
