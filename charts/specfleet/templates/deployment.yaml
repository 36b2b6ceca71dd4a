{{- $tag := include "specfleet.tag" . }}
{{- $secrets := list }}
{{- range .Values.imagePullSecrets }}
{{- $secrets = append $secrets (ternary (dict "name" .) . (kindIs "string" .)) }}
{{- end }}
{{- $image := printf "%s/specfleet-runtime:%s" .Values.registry $tag }}
{{- $images := dict "image" $image "cpuImage" (printf "%s-cpu" $image) "imagePullPolicy" .Values.imagePullPolicy "imagePullSecrets" $secrets }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "specfleet.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "specfleet.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "specfleet.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "specfleet.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "specfleet.name" . }}
      enableServiceLinks: false
      imagePullSecrets: {{ toJson $secrets }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ printf "%s/specfleet-operator:%s" .Values.registry $tag | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args: [operator, --health-host=0.0.0.0, --health-port=8080]
          env:
            - name: SPECFLEET_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: SPECFLEET_IDENTITY
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: SPECFLEET_RUNTIME
              value: {{ merge $images .Values.runtime | toJson | replace "$" "$$" | quote }}
          ports:
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /live, port: health}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /live, port: health}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
