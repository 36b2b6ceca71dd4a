# The operator from the chart that `make push` published, and a folder of SpeculativeDeployments from Git.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: specfleet, namespace: argocd}
spec:
  project: default
  source:
    repoURL: registry.example/ml/charts  # an OCI registry is written with no scheme
    chart: specfleet
    targetRevision: 0.1.0
    helm:
      valuesObject:
        monitoring: {podMonitors: true, alerts: true, dashboard: true}  # needs the Prometheus Operator
  destination: {server: "https://kubernetes.default.svc", namespace: specfleet-system}
  syncPolicy:
    automated: {prune: true, selfHeal: true}  # the CRD opts out of pruning
    syncOptions: [CreateNamespace=true, ServerSideApply=true]
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: models, namespace: argocd}
spec:
  project: default
  source: {repoURL: "https://git.example/ml/models.git", path: models, targetRevision: main}
  destination: {server: "https://kubernetes.default.svc", namespace: models}
  syncPolicy:
    automated: {prune: true, selfHeal: true}  # the operator never writes a spec, so this cannot undo a rollback
    syncOptions: [CreateNamespace=true, ServerSideApply=true]
    retry:  # the first sync may come before the CRD
      limit: 10
      backoff: {duration: 10s, factor: 2, maxDuration: 3m}
