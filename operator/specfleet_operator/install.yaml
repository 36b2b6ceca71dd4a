---
# Source: specfleet/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: specfleet-operator
  namespace: "placeholder-namespace"
  labels:
    app.kubernetes.io/name: specfleet-operator
    app.kubernetes.io/instance: "specfleet"
---
# Source: specfleet/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: specfleet-operator
  labels:
    app.kubernetes.io/name: specfleet-operator
    app.kubernetes.io/instance: "specfleet"
rules:
  - apiGroups: [specfleet.dev]
    resources: [speculativedeployments]
    verbs: [get, list, watch]
  - apiGroups: [specfleet.dev]
    resources: [speculativedeployments/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [controllerrevisions]
    verbs: [list, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch, create, delete]
  - apiGroups: [batch]
    resources: [cronjobs]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
# Source: specfleet/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: specfleet-operator
  labels:
    app.kubernetes.io/name: specfleet-operator
    app.kubernetes.io/instance: "specfleet"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: specfleet-operator
subjects:
  - kind: ServiceAccount
    name: specfleet-operator
    namespace: "placeholder-namespace"
---
# Source: specfleet/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: specfleet-operator-lease
  namespace: "placeholder-namespace"
  labels:
    app.kubernetes.io/name: specfleet-operator
    app.kubernetes.io/instance: "specfleet"
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [specfleet-operator]
    verbs: [get, update]
---
# Source: specfleet/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: specfleet-operator-lease
  namespace: "placeholder-namespace"
  labels:
    app.kubernetes.io/name: specfleet-operator
    app.kubernetes.io/instance: "specfleet"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: specfleet-operator-lease
subjects:
  - kind: ServiceAccount
    name: specfleet-operator
    namespace: "placeholder-namespace"
---
# Source: specfleet/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: specfleet-operator
  namespace: "placeholder-namespace"
  labels:
    app.kubernetes.io/name: specfleet-operator
    app.kubernetes.io/instance: "specfleet"
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: specfleet-operator
      app.kubernetes.io/instance: "specfleet"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: specfleet-operator
        app.kubernetes.io/instance: "specfleet"
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: specfleet-operator
              app.kubernetes.io/instance: "specfleet"
      serviceAccountName: specfleet-operator
      enableServiceLinks: false
      imagePullSecrets: []
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: "placeholder-registry/specfleet-operator:placeholder-tag"
          imagePullPolicy: IfNotPresent
          args:
            - operator
            - "--health-host=::"
            - --health-port=9090
            - --log-format=json
          env:
            - {name: USER, value: specfleet}
            - name: SPECFLEET_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: SPECFLEET_IDENTITY
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: SPECFLEET_POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: SPECFLEET_RUNTIME
              value: "{\"cacheVolume\":{},\"cpuImage\":\"placeholder-registry/specfleet-runtime:placeholder-tag-cpu\",\"env\":[],\"gatewayImage\":\"placeholder-registry/specfleet-gateway:placeholder-tag\",\"gpuResource\":\"nvidia.com/gpu\",\"image\":\"placeholder-registry/specfleet-runtime:placeholder-tag\",\"imagePullPolicy\":\"IfNotPresent\",\"imagePullSecrets\":[],\"operatorImage\":\"placeholder-registry/specfleet-operator:placeholder-tag\",\"runtimeClassName\":\"\",\"serviceMesh\":\"\"}"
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
          resources: {"limits":{"memory":"512Mi"},"requests":{"cpu":"50m","memory":"192Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
# Source: specfleet/templates/disruption-budget.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: specfleet-operator
  namespace: "placeholder-namespace"
  labels:
    app.kubernetes.io/name: specfleet-operator
    app.kubernetes.io/instance: "specfleet"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: specfleet-operator
      app.kubernetes.io/instance: "specfleet"
