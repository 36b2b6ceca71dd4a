# Behind a gateway that redacts and fails over, with traces, and with answers checked before each rollout and nightly.
#   kubectl create secret generic west --from-literal=key=...
#   kubectl create configmap chat-golden --from-file=cases.jsonl
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeDeployment
metadata: {name: chat}
spec:
  replicas: 2
  model: {name: HuggingFaceTB/SmolLM2-1.7B-Instruct}
  slo:
    timeToFirstToken: {percentile: 99, limit: 1s}   # also the limit at which the gateway turns to its fallbacks
  rollout: {steps: [0, 1, 10, 50, 100]}             # mirrored first, and then exact, with two pods too
  gateway:
    redaction: PersonalData
    fallbacks:
      - url: https://chat.west.example
        apiKeySecretRef: {name: west, key: key}
  telemetry:
    otlpEndpoint: http://collector.observability:4318
    traceRatio: 0.1
  golden:
    configMap: {name: chat-golden, key: cases.jsonl}   # or `golden: {}`, for the starter set
    tolerance: 5%
