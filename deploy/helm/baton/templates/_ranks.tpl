{{/*
A role whose replicas span hosts is a LeaderWorkerSet or else one StatefulSet, in which each run of `hosts` ordinals is a
worker or a group.

A StatefulSet replaces its pods from the highest ordinal down, and waits for each to be ready. So:
- A worker's highest pod has rank 0. It goes first, and drains.
- Only its lowest pod waits for the model to be ready. The others could not load it until that one is replaced too.
- Rank 0's port comes from the pods' revision, so that old and new pods do not meet meanwhile.
- The lowest pod is also ready while its rank 0 is of another revision. From Kubernetes 1.35, any pod that is not ready
  holds the upgrade up, and this one would never be replaced.
*/}}

{{/* Empty unless the role's workers span hosts. */}}
{{- define "baton.hosts" -}}
{{- $hosts := int (index .root.Values .role).hosts -}}
{{- if gt $hosts 1 }}{{ $hosts }}{{ end -}}
{{- end -}}

{{/* Deployment, StatefulSet or LeaderWorkerSet. */}}
{{- define "baton.kind" -}}
{{- if not (include "baton.hosts" .) }}Deployment{{ else if .root.Values.leaderWorkerSet }}LeaderWorkerSet{{ else }}StatefulSet{{ end -}}
{{- end -}}

{{- define "baton.apiVersion" -}}
{{- ternary "leaderworkerset.x-k8s.io/v1" "apps/v1" (eq (include "baton.kind" .) "LeaderWorkerSet") -}}
{{- end -}}

{{- define "baton.ranksInPod" -}}
{{- max 1 (index .root.Values .role).gpus -}}
{{- end -}}

{{- define "baton.ranks" -}}
{{- mul (include "baton.ranksInPod" .) (include "baton.hosts" . | default 1) -}}
{{- end -}}

{{- define "baton.checkRanks" -}}
{{- $own := index .root.Values .role -}}
{{- $ranks := int (include "baton.ranks" .) -}}
{{- if gt $ranks 64 -}}
  {{- fail (printf "%s.gpus times hosts is %d, and a worker has at most 64 ranks" .role $ranks) -}}
{{- end -}}
{{- if mod $ranks (int ($own.dp | default 1)) -}}
  {{- fail (printf "%s.dp must divide gpus times hosts, which is %d" .role $ranks) -}}
{{- end -}}
{{- if and (gt $ranks 1) $own.gpus (contains "/mig-" .root.Values.gpuResource) -}}
  {{- fail (printf "%s.gpus and hosts must be 1 with a MIG gpuResource: NCCL needs whole GPUs" .role) -}}
{{- end -}}
{{- if eq (include "baton.kind" .) "StatefulSet" -}}
  {{- if $own.autoscaling.enabled -}}
    {{- fail (printf "with %s.hosts above 1, autoscaling must be off: it adds and removes pods, not whole workers" .role) -}}
  {{- end -}}
  {{- if ne (printf "%v %v" $own.rollingUpdate.maxSurge $own.rollingUpdate.maxUnavailable) "0 1" -}}
    {{- fail (printf "with %s.hosts above 1, rollingUpdate must be {maxSurge: 0, maxUnavailable: 1}: a StatefulSet stops a worker before it starts the new one" .role) -}}
  {{- end -}}
{{- end -}}
{{- if include "baton.hosts" . -}}
  {{- if and $own.disruptionBudget.enabled (kindIs "string" $own.disruptionBudget.maxUnavailable) -}}
    {{- fail (printf "with %s.hosts above 1, disruptionBudget.maxUnavailable must be a number: a share of the pods may be a larger share of the workers" .role) -}}
  {{- end -}}
  {{- /* The label controller-revision-hash is the name and 11 more characters. A LeaderWorkerSet adds an ordinal first. */ -}}
  {{- $most := ternary 48 52 .root.Values.leaderWorkerSet -}}
  {{- if gt (len (printf "%s-%s" (include "baton.name" .root) .role)) $most -}}
    {{- fail (printf "with %s.hosts above 1, the name is too long for a StatefulSet: set a fullnameOverride of at most %d characters" .role (sub $most 8)) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Shell that finds this pod's place in its worker. */}}
{{- define "baton.groupPlace" -}}
{{- $hosts := include "baton.hosts" . -}}
{{- $name := printf "%s-%s" (include "baton.name" .root) .role -}}
ordinal=${POD_NAME##*-}
leader=$((ordinal / {{ $hosts }} * {{ $hosts }} + {{ sub $hosts 1 }}))
host={{ $name }}-$leader.{{ $name }}
sum=$(echo "${POD_REVISION:?}" | cksum)
port=$((10000 + ${sum% *} % 20000))
{{- end -}}

{{- define "baton.groupCommand" -}}
- sh
- -ec
- |
  {{- if .root.Values.leaderWorkerSet }}
  host=${LWS_LEADER_ADDRESS:?} port=8300
  rank=$((${LWS_WORKER_INDEX:?} * {{ include "baton.ranksInPod" . }}))
  {{- else }}
  {{- include "baton.groupPlace" . | nindent 2 }}
  rank=$(((leader - ordinal) * {{ include "baton.ranksInPod" . }}))
  {{- end }}
  exec "$0" "$@" "--tp-rank=$rank" "--tp-leader=$host:$port"
- baton-{{ .role }}
{{- end -}}

{{- define "baton.groupReadiness" -}}
{{- $own := ternary "[::1]" "127.0.0.1" (eq .root.Values.ipFamily "IPv6") -}}
exec:
  command:
    - sh
    - -ec
    - |
      {{- include "baton.groupPlace" . | nindent 6 }}
      ask() { curl -fsS --noproxy '*' --max-time 2 "http://$1:8001/$2"; }
      if [ $((ordinal % {{ include "baton.hosts" . }})) != 0 ]; then
        ask '{{ $own }}' health
      elif ! ask '{{ $own }}' ready; then
        theirs=$(ask "$host" leader)
        [ "$theirs" != "$host:$port" ]
      fi
{{- end -}}
