# Applies ./specfleet, and then the SpeculativeDeployments in ./models, from the repository that Flux was bootstrapped on.
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: specfleet, namespace: flux-system}
spec:
  interval: 10m
  sourceRef: {kind: GitRepository, name: flux-system}
  path: ./specfleet
  prune: true
  wait: true
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: models, namespace: flux-system}
spec:
  dependsOn:
    - name: specfleet
  interval: 10m
  retryInterval: 1m
  sourceRef: {kind: GitRepository, name: flux-system}
  path: ./models
  prune: true
  # Ready once every rollout is promoted. Allow for loading the model and for all of the steps.
  wait: true
  timeout: 45m
