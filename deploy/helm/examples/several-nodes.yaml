# Several nodes with RDMA, with the cuda image. It needs a ReadOnlyMany or ReadWriteMany claim that holds the model, the
# two Secrets, an RDMA device plugin, the Prometheus operator and an adapter for external metrics.
model:
  path: Qwen3-8B
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true}
  servedNames: [Qwen/Qwen3-8B]
secrets:
  clusterToken: {name: baton-token}
  apiKeys: {name: baton-api-keys}
rdma:
  resource: rdma/hca_shared
serviceMonitor:
  enabled: true
router:
  replicas: 3
  resources:
    requests: {cpu: 2, memory: 4Gi}
prefill:
  tolerations: &gpu-nodes [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 8}
decode:
  tolerations: *gpu-nodes
  autoscaling: {enabled: true, minReplicas: 4, maxReplicas: 16}
