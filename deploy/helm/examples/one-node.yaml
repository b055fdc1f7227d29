# One node with 8 GPUs, with the cuda image. The claim `models` holds one download for all pods.
model:
  hubName: Qwen/Qwen3-8B # with --set model.revision=COMMIT
  volume:
    persistentVolumeClaim: {claimName: models}
# With every GPU taken, an old worker must go before a new one can start.
prefill:
  replicas: 3
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
decode:
  replicas: 5
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
