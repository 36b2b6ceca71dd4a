# A gated model, downloaded once into a shared claim, behind an API key and TLS. Make the claim and the Secrets first:
#   kubectl create secret generic chat-key --from-literal=key="$(openssl rand -hex 32)"
#   kubectl create secret generic hub --from-file=token=$HOME/.cache/huggingface/token
#   kubectl create secret tls chat-tls --cert=chat.crt --key=chat.key   # or let cert-manager keep it
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeDeployment
metadata: {name: chat}
spec:
  replicas: 2
  apiKeySecretRef: {name: chat-key, key: key}
  tlsSecretRef: {name: chat-tls}
  model:
    name: meta-llama/Llama-3.1-8B-Instruct
    revision: main  # give a commit; a branch is pinned to the one that the revision's first pod loads
    hubTokenSecretRef: {name: hub, key: token}
    cacheClaim: models  # ReadWriteMany
  rollout:
    probes: {}  # a canary that gets no traffic is sent synthetic requests, with the key
