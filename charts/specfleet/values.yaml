# Where `make images push REGISTRY=...` put the images.
registry: localhost
# The images' tag. Unless given, the chart's appVersion.
tag: ""
imagePullPolicy: IfNotPresent
# Names of Secrets, as `- name: x` or `- x`. Each must exist in the operator's namespace and in every deployment's.
imagePullSecrets: []

# Operator pods. One holds the Lease and the others stand by.
replicas: 1
resources:
  requests: {cpu: 50m, memory: 192Mi}
  limits: {memory: 512Mi}

# These shape the pods of revisions made from now on. No running pod restarts when they change.
runtime:
  # For GPU pods only.
  runtimeClassName: ""
  gpuResource: nvidia.com/gpu
  # Any VolumeSource, mounted at /cache for models and compiled kernels. Unless given, an emptyDir.
  cacheVolume: {}
  # More environment variables, as in a container.
  env: []
