{{- if not .Values.secrets.clusterToken.name -}}
{{- $key := .Values.secrets.clusterToken.key -}}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (include "baton.tokenSecret" .) -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "baton.metadata" (dict "root" . "suffix" "cluster-token") | nindent 2 }}
data:
  {{ quote $key }}: {{ dig "data" $key (randAlphaNum 48 | b64enc) $kept | quote }}
{{- end }}
