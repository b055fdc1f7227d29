{{- /*
A token that the chart drew would change with every render. So the Secret is rendered empty, and Kubernetes fills it
once, with the credential of an account that may do nothing.
*/ -}}
{{- if not .Values.secrets.clusterToken.name -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "baton.metadata" (dict "root" . "suffix" "members") | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "baton.metadata" (dict "root" . "suffix" "members") | nindent 2 }}
  annotations:
    kubernetes.io/service-account.name: {{ include "baton.name" . }}-members
type: kubernetes.io/service-account-token
{{- end }}
