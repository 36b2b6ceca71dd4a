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

{{- /* Takes the root, a suffix for the name, and more labels. */}}
{{- define "specfleet.monitoringMetadata" -}}
{{- $root := index . 0 -}}
name: {{ $root.Release.Name }}-{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels: {{ merge dict (index . 2 | default dict) (include "specfleet.labels" $root | fromYaml) | toJson }}
{{- end }}
