# Runs with no GPU, for example in `specfleet sandbox up --model HuggingFaceTB/SmolLM2-135M-Instruct`.
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeDeployment
metadata: {name: small}
spec:
  gpus: 0
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    weights: fp8
    kvCache: {size: 128Mi}
    maxContext: 2048
  resources:
    requests: {cpu: 0.5}
    limits: {cpu: 1, memory: 2Gi}
