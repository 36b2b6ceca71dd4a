# Replaces pods in place. With one replica, nothing serves while the new pod loads, or the old one after a rollback.
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeDeployment
metadata: {name: chat}
spec:
  model: {name: HuggingFaceTB/SmolLM2-1.7B-Instruct}
  rollout: {maxSurge: 0, maxUnavailable: 1, steps: [100]}
