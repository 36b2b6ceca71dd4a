# Scales on the requests in the engines. The query uses the labels that the chart's PodMonitor adds.
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeDeployment
metadata: {name: chat, namespace: models}
spec:
  # No `replicas`: each sync would undo the autoscaler's choice.
  model: {name: HuggingFaceTB/SmolLM2-1.7B-Instruct}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: chat, namespace: models}
spec:
  scaleTargetRef: {apiVersion: specfleet.dev/v1alpha1, kind: SpeculativeDeployment, name: chat}
  minReplicaCount: 1  # with no pod there is no metric to scale up on
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 900}  # a pod takes minutes to load again
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: >-
          sum(avg_over_time(vllm:num_requests_running{namespace="models", deployment="chat"}[1m]))
          + sum(avg_over_time(vllm:num_requests_waiting{namespace="models", deployment="chat"}[1m]))
        threshold: "16"  # for each pod: find with `specfleet bench --concurrency` how many still meet the SLO
        ignoreNullValues: "false"  # a lost metric is an error, and no reason to scale down
