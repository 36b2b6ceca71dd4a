{{- $tag := include "specfleet.tag" . }}
{{- $secrets := list }}
{{- range .Values.imagePullSecrets }}
{{- $secrets = append $secrets (ternary (dict "name" .) . (kindIs "string" .)) }}
{{- end }}
{{- $image := printf "%s/specfleet-runtime:%s" .Values.registry $tag }}
{{- $images := dict "image" $image "cpuImage" (printf "%s-cpu" $image) "imagePullPolicy" .Values.imagePullPolicy "imagePullSecrets" $secrets }}
{{- range $kind := list "gateway" "operator" }}
{{- $_ := set $images (printf "%sImage" $kind) (printf "%s/specfleet-%s:%s" $.Values.registry $kind $tag) }}
{{- end }}
{{- with .Values.monitoring.scrapers }}
{{- $_ := set $images "scrapers" . }}
{{- end }}
{{- /* The operator detects a setting that it is not given. */}}
{{- $runtime := deepCopy .Values.runtime }}
{{- range $name := list "listenHost" "fixedUser" "drainByReadiness" }}
{{- if eq (get $runtime $name | toString) "auto" }}
{{- $_ := unset $runtime $name }}
{{- end }}
{{- end }}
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
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- range $field := list "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- include "specfleet.labels" . | nindent 14 }}
      serviceAccountName: {{ include "specfleet.name" . }}
      enableServiceLinks: false
      imagePullSecrets: {{ toJson $secrets }}
      {{- /* The image's own user is 65532. Naming none here lets OpenShift assign one. */}}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ $images.operatorImage | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - operator
            - "--health-host=::"
            - --health-port=9090
            - --log-format={{ .Values.logFormat }}
            {{- range .Values.watchNamespaces }}
            - --namespace={{ . }}
            {{- end }}
          env:
            {{- /* kopf asks for a user name, and the image has none for a user that the cluster assigns. */}}
            - {name: USER, value: specfleet}
            - name: SPECFLEET_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: SPECFLEET_IDENTITY
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: SPECFLEET_POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: SPECFLEET_RUNTIME
              value: {{ merge $images $runtime | toJson | replace "$" "$$" | quote }}
          ports:
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /live, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /live, port: metrics}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
