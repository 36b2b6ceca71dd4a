# A model that outgrows a node. Each replica is two pods of eight GPUs, and both replicas share a draft pool.
# That is 34 GPUs, and 16 more during a rollout. `specfleet plan` sizes such a layout.
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeDeployment
metadata: {name: large}
spec:
  replicas: 2
  gpus: 8                 # tensor parallel, in each pod
  pipelineParallel: 2     # pods in each replica
  model:
    name: meta-llama/Llama-3.1-405B-Instruct
    weights: fp8
    maxContext: 32768
    hubTokenSecretRef: {name: hub, key: token}
    cacheClaim: models    # ReadWriteMany; without one, a replica downloads the model again whenever it restarts
  speculation:
    pool:
      model: {name: meta-llama/Llama-3.2-1B-Instruct, maxContext: 32768}
      replicas: 2
      gpus: 1
      resources: {limits: {memory: 16Gi}}
  rollout: {progressDeadline: 2h}
  resources:
    limits: {memory: 512Gi}
