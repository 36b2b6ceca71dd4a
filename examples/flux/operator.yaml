# The operator, from the chart that `make push` published. In Git, this file goes in ./specfleet.
apiVersion: source.toolkit.fluxcd.io/v1
kind: OCIRepository
metadata: {name: specfleet, namespace: flux-system}
spec:
  interval: 1h
  url: oci://registry.example/ml/charts/specfleet
  ref: {tag: 0.1.0}
  layerSelector: {mediaType: application/vnd.cncf.helm.chart.content.v1.tar+gzip, operation: copy}
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata: {name: specfleet, namespace: flux-system}
spec:
  interval: 1h
  chartRef: {kind: OCIRepository, name: specfleet}
  releaseName: specfleet
  targetNamespace: specfleet-system
  install: {createNamespace: true}
  values:
    monitoring: {podMonitors: true, alerts: true, dashboard: true}  # needs the Prometheus Operator
