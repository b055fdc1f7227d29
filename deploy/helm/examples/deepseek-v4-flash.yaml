# DeepSeek V4 Flash with the cuda image. Each replica is one pod with a group of 4 H100s, so this takes 12 of them. It
# needs an RDMA device plugin, and a ReadOnlyMany or ReadWriteMany claim that holds the model.
model:
  path: DeepSeek-V4-Flash
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true}
  servedNames: [deepseek-ai/DeepSeek-V4-Flash]
rdma:
  resource: rdma/hca_shared
prefill: &worker
  replicas: 1
  gpus: 4
  dp: 4
  resources:
    requests: {cpu: 16, memory: 64Gi}
  sharedMemory: 4Gi
  # A surge would need 4 spare GPUs on one node.
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
decode:
  <<: *worker
  # One serves while the other is replaced.
  replicas: 2
