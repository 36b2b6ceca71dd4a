# Serves a folder on the claim `models`, and so never calls the hub. A draft model is named by its folder too.
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeDeployment
metadata: {name: chat}
spec:
  gpus: 1
  model: {name: /models/chat-v1}  # give each version a folder of its own, so that a rollback finds the old one
  podTemplate:
    spec:
      volumes: [{name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}]
      containers: [{name: runtime, volumeMounts: [{name: models, mountPath: /models}]}]
