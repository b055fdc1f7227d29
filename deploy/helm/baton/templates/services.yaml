{{- $routers := dict "root" . "role" "router" -}}
{{- if not (or (eq .Values.service.type "ClusterIP") (include "baton.hasKeys" .) .Values.service.publishWithoutKey) -}}
  {{- fail (printf "a %s Service would let anyone use the model: set secrets.apiKeys.name, or accept that with service.publishWithoutKey=true" .Values.service.type) -}}
{{- end -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" $routers | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "baton.selector" $routers | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: http
      appProtocol: {{ if .Values.secrets.tls.name }}https{{ else }}http{{ end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (dict "root" . "role" "control" "suffix" "control") | nindent 2 }}
spec:
  clusterIP: None
  # Workers find every router by this name, and a router is ready only once they have.
  publishNotReadyAddresses: true
  selector:
    {{- include "baton.selector" $routers | nindent 4 }}
  ports:
    - {name: control, port: 8100, targetPort: control}
{{- range $role := list "prefill" "decode" }}
{{- $context := dict "root" $ "role" $role "suffix" $role }}
{{- if eq (include "baton.kind" $context) "StatefulSet" }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" $context | nindent 2 }}
spec:
  clusterIP: None
  # Ranks find their rank 0 by its pod's name, before they can load anything.
  publishNotReadyAddresses: true
  selector:
    {{- include "baton.selector" $context | nindent 4 }}
{{- end }}
{{- end }}
