{{- if .Values.networkPolicy.enabled -}}
{{- $all := dict "root" . -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (dict "root" . "suffix" "internal") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "baton.selector" $all | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # On every port, because UCX, NCCL and ranks choose their own.
    - from:
        - podSelector:
            matchLabels:
              {{- include "baton.selector" $all | nindent 14 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (dict "root" . "suffix" "http") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "baton.selector" (dict "root" . "role" "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000, protocol: TCP}]
      {{- with .Values.networkPolicy.httpFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
