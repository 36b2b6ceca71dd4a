# Plain Prometheus rules, which the chart wraps in a PrometheusRule. docs/runbook.md has an entry for each.
groups:
  - name: specfleet-operator
    rules:
      - alert: SpecfleetNoLeader
        expr: absent(specfleet_operator_leader{job="specfleet-operator"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No operator holds the Lease. Pods serve on, but none is replaced and no canary is judged.
      - alert: SpecfleetReconcilesFailing
        expr: >-
          sum by (namespace) (rate(specfleet_operator_reconciles_total{job="specfleet-operator", outcome=~"api_error|error"}[5m]))
          / sum by (namespace) (rate(specfleet_operator_reconciles_total{job="specfleet-operator"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the operator's rounds fail."
      - alert: SpecfleetOperatorLagging
        expr: >-
          histogram_quantile(0.9, sum by (namespace, pod, le)
          (rate(specfleet_operator_loop_lag_seconds_bucket{job="specfleet-operator"}[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} is short of CPU, so its decisions are late."

  - name: specfleet-deployments
    rules:
      # The last clause keeps a first, long download from paging anyone.
      - alert: SpecfleetUnavailable
        expr: >-
          max by (namespace, deployment) (specfleet_operator_condition{type="Available"}) == 0
          and max by (namespace, deployment) (specfleet_operator_replicas{state="desired"}) > 0
          and max by (namespace, deployment) (max_over_time(specfleet_operator_replicas{state="ready"}[1d])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} has no pod that serves."
      # A canary that its breach has paused is out of traffic, and hurts nobody.
      - alert: SpecfleetSLOBreached
        expr: >-
          max by (namespace, deployment) (specfleet_operator_condition{type="SLOMet"}) == 0
          unless on (namespace, deployment) specfleet_operator_condition{type="Stalled", reason="PausedOnBreach"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} is in a breach that no rollback has ended."
      - alert: SpecfleetStalled
        expr: max by (namespace, deployment) (specfleet_operator_condition{type="Stalled"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} was rolled back, or cannot run its spec."
      - alert: SpecfleetRolloutHeld
        expr: >-
          max by (namespace, deployment, reason)
          (specfleet_operator_condition{type="Reconciling", reason=~"Overloaded|PoolUnavailable|.+InUse"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The rollout of {{ $labels.namespace }}/{{ $labels.deployment }} is held: {{ $labels.reason }}."
      - alert: SpecfleetPoolDegraded
        expr: max by (namespace, deployment) (specfleet_operator_condition{type="PoolReady", reason="PoolDegraded"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} serves without all of its draft pool."
      # Less than a quarter is left of a gain that it had for a tenth of the last week. Status outlasts the traffic.
      - alert: SpecfleetSpeedupLost
        expr: >-
          max by (namespace, deployment) (specfleet_operator_speedup)
          < 1 + 0.25 * ((max by (namespace, deployment)
          (quantile_over_time(0.9, specfleet_operator_speedup[7d])) >= 1.2) - 1)
          and sum by (namespace, deployment) (rate(specfleet_decode_seconds_total{job="specfleet-runtime"}[10m])) > 0
        for: 25m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.namespace }}/{{ $labels.deployment }} has lost its gain from speculation, which is now {{ $value }}x.
      - alert: SpecfleetPodsUnreadable
        expr: >-
          max by (namespace, deployment) (specfleet_operator_replicas{state="ready"})
          - max by (namespace, deployment) (specfleet_operator_replicas{state="scraped"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The operator cannot read {{ $value }} of the pods of {{ $labels.namespace }}/{{ $labels.deployment }}."
      - alert: SpecfleetGoldenDrift
        expr: max by (namespace, deployment) (specfleet_operator_condition{type="GoldenPassed"}) == 0
        labels: {severity: warning}
        annotations:
          summary: "The answers of {{ $labels.namespace }}/{{ $labels.deployment }} fail their golden check."

  - name: specfleet-gateways
    rules:
      - alert: SpecfleetCircuitOpen
        expr: max by (namespace, deployment) (specfleet_gateway_circuit_open{job="specfleet-gateway"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The gateway of {{ $labels.namespace }}/{{ $labels.deployment }} finds a route failing or slow."
      - alert: SpecfleetGatewayFailing
        expr: >-
          sum by (namespace, deployment) (rate(specfleet_gateway_requests_total{job="specfleet-gateway", code=~"5.."}[5m]))
          / sum by (namespace, deployment) (rate(specfleet_gateway_requests_total{job="specfleet-gateway"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail at the gateway of {{ $labels.namespace }}/{{ $labels.deployment }}."
      # Behind a gateway, pods never see the requests that have a wrong key.
      - alert: SpecfleetGatewayRefusing
        expr: >-
          sum by (namespace, deployment, code)
          (rate(specfleet_gateway_requests_total{job="specfleet-gateway", route="gateway", code=~"4.."}[5m]))
          > on (namespace, deployment) group_left ()
          0.2 * sum by (namespace, deployment) (rate(specfleet_gateway_requests_total{job="specfleet-gateway"}[5m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The gateway of {{ $labels.namespace }}/{{ $labels.deployment }} refuses many requests with {{ $labels.code }}."
      - alert: SpecfleetStreamsBroken
        expr: >-
          sum by (namespace, deployment, reason)
          (increase(specfleet_gateway_streams_broken_total{job="specfleet-gateway"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Streams from {{ $labels.namespace }}/{{ $labels.deployment }} broke off: {{ $labels.reason }}."
      # One lost pod resumes many streams at once, so this waits for losses that go on. A planned hand-over is none.
      - alert: SpecfleetStreamsResuming
        expr: >-
          sum by (namespace, deployment)
          (increase(specfleet_gateway_streams_resumed_total{job="specfleet-gateway", reason!="leaving"}[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "The pods of {{ $labels.namespace }}/{{ $labels.deployment }} keep dying or freezing in mid-stream."

  - name: specfleet-runtimes
    rules:
      - alert: SpecfleetEngineHung
        expr: max by (namespace, deployment, pod) (specfleet_longest_wait_seconds{job="specfleet-runtime"}) > 60
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has work, and finishes no step."
      - alert: SpecfleetRequestsFailing
        expr: >-
          sum by (namespace, deployment) (rate(specfleet_requests_failed_total{job="specfleet-runtime"}[5m]))
          / (sum by (namespace, deployment) (rate(specfleet_requests_failed_total{job="specfleet-runtime"}[5m]))
          + sum by (namespace, deployment) (rate(vllm:request_success_total{job="specfleet-runtime"}[5m]))) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.namespace }}/{{ $labels.deployment }} fail."
      - alert: SpecfleetShedding
        expr: sum by (namespace, deployment) (rate(specfleet_requests_shed_total{job="specfleet-runtime"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} refuses requests because its queues are full."
      # Full queues have the alert above.
      - alert: SpecfleetRefusing
        expr: >-
          sum by (namespace, deployment, cause) (rate(specfleet_requests_refused_total{job="specfleet-runtime",
          cause=~"api_key|unknown_model|context_length|unsupported"}[5m]))
          > on (namespace, deployment) group_left ()
          0.25 * sum by (namespace, deployment) (rate(vllm:request_success_total{job="specfleet-runtime"}[5m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} refuses many of its requests: {{ $labels.cause }}."
      - alert: SpecfleetCacheThrashing
        expr: sum by (namespace, deployment) (rate(vllm:num_preemptions_total{job="specfleet-runtime"}[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} keeps preempting requests for lack of KV cache."
