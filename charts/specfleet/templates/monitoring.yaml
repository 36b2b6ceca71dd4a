{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.podMonitors }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "specfleet.monitoringMetadata" (list . "operator" $monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "specfleet.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $monitoring.interval }}
      # A deployment's series name its namespace, which must win over the operator's own.
      honorLabels: true
      relabelings:
        - {action: replace, targetLabel: job, replacement: specfleet-operator}
{{- range $kind, $label := dict "runtime" "revision" "gateway" "gateway" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "specfleet.monitoringMetadata" (list $ $kind $monitoring.labels) | nindent 2 }}
spec:
  namespaceSelector:
    {{- with $.Values.watchNamespaces }}
    matchNames: {{ toJson . }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchExpressions:
      - {key: specfleet.dev/{{ $label }}, operator: Exists}
  podMetricsEndpoints:
    - port: admin
      interval: {{ $monitoring.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: specfleet-{{ $kind }}}
        {{- if eq $kind "gateway" }}
        - {action: replace, targetLabel: deployment, sourceLabels: [__meta_kubernetes_pod_label_specfleet_dev_gateway]}
        {{- else }}
        # The owner's name is whole, whereas a pod's label shortens a long one.
        - {action: replace, targetLabel: deployment, sourceLabels: [__meta_kubernetes_pod_controller_name]}
        - {action: replace, targetLabel: revision, sourceLabels: [__meta_kubernetes_pod_label_specfleet_dev_revision]}
        {{- end }}
{{- end }}
{{- end }}
{{- if $monitoring.alerts }}
{{- /* Another release's leader must not hide the loss of this one's. */}}
{{- $job := "job=\"specfleet-operator\"" }}
{{- $rules := .Files.Get "files/alerts.yaml" | replace $job (printf "%s, namespace=%q" $job .Release.Namespace) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "specfleet.monitoringMetadata" (list . "alerts" $monitoring.labels) | nindent 2 }}
spec: {{- $rules | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "specfleet.monitoringMetadata" (list . "dashboard" $monitoring.dashboardLabels) | nindent 2 }}
data:
  specfleet.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
