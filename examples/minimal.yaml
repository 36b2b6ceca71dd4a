# One GPU pod behind the Service `chat`. It drafts by looking up repeats, which needs no second model.
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeDeployment
metadata: {name: chat}
spec:
  model: {name: HuggingFaceTB/SmolLM2-1.7B-Instruct}
