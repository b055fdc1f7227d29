{{- range $role := list "router" "prefill" "decode" }}
{{- $own := index $.Values $role }}
{{- $context := dict "root" $ "role" $role "suffix" $role }}
{{- $hosts := include "baton.hosts" $context }}
{{- include "baton.checkRanks" $context }}
---
apiVersion: apps/v1
kind: {{ if $hosts }}StatefulSet{{ else }}Deployment{{ end }}
metadata:
  {{- include "baton.metadata" $context | nindent 2 }}
spec:
  {{- if not ($own.autoscaling).enabled }}
  replicas: {{ mul $own.replicas ($hosts | default 1) }}
  {{- end }}
  # Time for workers and routers to find a new pod, before an old one goes.
  minReadySeconds: 30
  {{- if $hosts }}
  serviceName: {{ include "baton.name" $ }}-{{ $role }}
  podManagementPolicy: Parallel
  updateStrategy:
    type: RollingUpdate
    # One pod at a time: any more would reach into the next worker.
    rollingUpdate: {partition: 0}
  {{- else }}
  progressDeadlineSeconds: {{ add 3600 ($own.startupSeconds | default 0) }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- toYaml $own.rollingUpdate | nindent 6 }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "baton.selector" $context | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "baton.selector" $context | fromYaml) ($own.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $own.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "baton.pod" $context | nindent 6 }}
{{- if $own.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "baton.metadata" $context | nindent 2 }}
spec:
  maxUnavailable: {{ $own.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "baton.selector" $context | nindent 6 }}
{{- end }}
{{- end }}
