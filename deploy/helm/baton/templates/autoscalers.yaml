{{- range $role := list "prefill" "decode" }}
{{- $own := (index $.Values $role).autoscaling }}
{{- $context := dict "root" $ "role" $role "suffix" $role }}
{{- if $own.enabled }}
{{- if gt (int $own.minReplicas) (int $own.maxReplicas) }}
{{- fail (printf "%s.autoscaling.minReplicas is above maxReplicas" $role) }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "baton.metadata" $context | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: {{ include "baton.apiVersion" $context }}, kind: {{ include "baton.kind" $context }}, name: {{ include "baton.name" $ }}-{{ $role }}}
  minReplicas: {{ $own.minReplicas }}
  maxReplicas: {{ $own.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: {{ ternary "baton_prefill_waiting_tokens" "baton_decode_kv_usage_ratio" (eq $role "prefill") }}
          selector: {matchLabels: {service: {{ include "baton.name" $ }}}}
        {{- if eq $role "prefill" }}
        target: {type: AverageValue, averageValue: "{{ int $own.targetWaitingTokens }}"}
        {{- else }}
        target: {type: Value, value: {{ mul $own.targetKvUsagePercent 10 }}m}
        {{- end }}
  {{- with $own.behavior }}
  behavior:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
