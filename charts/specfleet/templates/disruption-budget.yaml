apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "specfleet.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "specfleet.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "specfleet.labels" . | nindent 6 }}
