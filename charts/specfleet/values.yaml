# Where `make images push REGISTRY=...` put the images.
registry: localhost
# The images' tag. Unless given, the chart's appVersion.
tag: ""
imagePullPolicy: IfNotPresent
# Names of Secrets, as `- name: x` or `- x`. Each must exist in the operator's namespace and in every deployment's.
imagePullSecrets: []

# The namespaces to serve, each through a Role. None means the whole cluster, through a ClusterRole.
watchNamespaces: []
# Turn this off where something else owns the CRD, such as another release or the cluster's administrator.
installCRD: true

# Operator pods. One holds the Lease and the others stand by.
replicas: 2
resources:
  requests: {cpu: 50m, memory: 192Mi}
  limits: {memory: 512Mi}
# json or text.
logFormat: json
# These five apply to the operator's pods alone.
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
podAnnotations: {}

monitoring:
  # These two need the Prometheus Operator's CRDs.
  podMonitors: false
  alerts: false
  # For the PodMonitors and the PrometheusRule, if your Prometheus selects them by label.
  labels: {}
  interval: 15s
  # Who may scrape the pods that the operator's NetworkPolicies close: runtimes behind a gateway, and draft pools.
  # These are NetworkPolicy peers, such as `- namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}`.
  scrapers: []
  # A ConfigMap for Grafana's sidecar, which finds it by these labels.
  dashboard: false
  dashboardLabels: {grafana_dashboard: "1"}

# These shape the pods of revisions made from now on. No running pod restarts when they change.
runtime:
  # For GPU pods only.
  runtimeClassName: ""
  gpuResource: nvidia.com/gpu
  # Any VolumeSource, mounted at /cache for models and compiled kernels. Unless given, an emptyDir.
  cacheVolume: {}
  # More environment variables, as in a container.
  env: []
  # The address that pods bind to. auto is :: (both families) where the cluster's first family is IPv6, else 0.0.0.0.
  listenHost: auto
  # Whether pods run as user 65532, or as whichever the cluster assigns. auto is false on OpenShift, else true.
  fixedUser: auto
  # Whether a pod leaves its Service by turning unready, and not by losing its label. auto is true with Cilium.
  drainByReadiness: auto
  # Set this to istio if the pods get Istio's sidecars.
  serviceMesh: ""
