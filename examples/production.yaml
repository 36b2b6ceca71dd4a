# FP8 weights, two drafters, and SLOs that each new revision must meet. Set the limits from your own measurements.
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeDeployment
metadata: {name: chat}
spec:
  replicas: 2
  gpus: 1
  model:
    name: HuggingFaceTB/SmolLM2-1.7B-Instruct
    servedNames: [assistant]
    weights: fp8
    kvCache: {dtype: fp8, size: 2Gi}
    maxContext: 4096
  speculation:
    drafters:
      - {type: model, name: HuggingFaceTB/SmolLM2-135M-Instruct}
      - {type: suffix}
    allowedK: [0, 1, 3, 5]
    minAcceptance: 0.25
  slo:
    timePerToken: {percentile: 99, limit: 120ms}
    timeToFirstToken: {percentile: 95, limit: 2s}
    requestLatency: {percentile: 95, limit: 1m}
    errorRate: 1%
    onBreach: Rollback
  rollout:
    steps: [10, 50, 100]
    stepDuration: 60s
    maxSurge: 1
    maxUnavailable: 0
    progressDeadline: 30m
    keepWarm: 10m
    watchWindow: 1h
    drainTimeout: 5m
  resources:
    limits: {memory: 8Gi}
