# A checkpoint on the volume claim `models`, a draft model from the hub with the token in the Secret `hub`, and a node
# selector.
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeDeployment
metadata: {name: tuned}
spec:
  model: {name: /models/tuned}
  speculation:
    drafters: [{type: model, name: HuggingFaceTB/SmolLM2-135M-Instruct}]
  podTemplate:
    spec:
      nodeSelector: {nvidia.com/gpu.family: hopper}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
      containers:
        - name: runtime
          volumeMounts: [{name: models, mountPath: /models}]
          env:
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: hub, key: token}}
