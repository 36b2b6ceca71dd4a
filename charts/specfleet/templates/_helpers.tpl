{{- define "specfleet.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{- define "specfleet.labels" -}}
app.kubernetes.io/name: specfleet-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "specfleet.tag" -}}
{{ .Values.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "specfleet.subjects" -}}
- kind: ServiceAccount
  name: {{ include "specfleet.name" . }}
  namespace: {{ .Release.Namespace | quote }}
{{- end }}
