# DeepSeek V3.1 with the cuda image. Each replica is a group of 8 workers on two nodes of 8 H100s, so this takes six
# nodes. It needs the LeaderWorkerSet controller, an RDMA device plugin, and a ReadOnlyMany or ReadWriteMany claim that
# holds the model.
model:
  path: DeepSeek-V3.1
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true}
  servedNames: [deepseek-ai/DeepSeek-V3.1]
rdma:
  resource: rdma/hca_shared
leaderWorkerSet: true
prefill: &worker
  replicas: 1
  hosts: 2
  gpus: 8
  dp: 8
  resources:
    requests: {cpu: 32, memory: 128Gi}
  sharedMemory: 8Gi
  startupSeconds: 3600
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
decode:
  <<: *worker
  # One serves while the other is replaced.
  replicas: 2
