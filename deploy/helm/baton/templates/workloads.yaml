{{- include "baton.checkWeights" . }}
{{- range $role := list "router" "prefill" "decode" }}
{{- $own := index $.Values $role }}
{{- $context := dict "root" $ "role" $role "suffix" $role }}
{{- $hosts := include "baton.hosts" $context }}
{{- include "baton.checkRanks" $context }}
---
apiVersion: {{ include "baton.apiVersion" $context }}
kind: {{ include "baton.kind" $context }}
metadata:
  {{- include "baton.metadata" $context | nindent 2 }}
  {{- if eq $role "router" }}
  annotations:
    baton/weights: {{ include "baton.weights" $ | quote }}
  {{- end }}
spec:
  {{- if eq (include "baton.kind" $context) "LeaderWorkerSet" }}
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  # The first pod cannot be ready without the others.
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration:
      {{- toYaml $own.rollingUpdate | nindent 6 }}
  leaderWorkerTemplate:
    size: {{ $hosts }}
    # When one rank ends, all do. Restarting them in place keeps the nodes, and a model that was downloaded.
    restartPolicy: None
    workerTemplate:
      {{- include "baton.podTemplate" $context | nindent 6 }}
  {{- else }}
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
    {{- include "baton.podTemplate" $context | nindent 4 }}
  {{- end }}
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
