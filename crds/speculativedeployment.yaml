# Generated from crds/specfleet_api by `python -m specfleet_api.generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: speculativedeployments.specfleet.dev
  annotations: {helm.sh/resource-policy: keep, argocd.argoproj.io/sync-options: 'Prune=false,Delete=false'}
spec:
  group: specfleet.dev
  scope: Namespaced
  names:
    kind: SpeculativeDeployment
    plural: speculativedeployments
    singular: speculativedeployment
    shortNames: [specdep]
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale: {specReplicasPath: .spec.replicas, statusReplicasPath: .status.replicas, labelSelectorPath: .status.selector}
    additionalPrinterColumns:
    - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status', priority: 0}
    - {name: K, type: integer, jsonPath: .status.k, priority: 0}
    - {name: Acceptance, type: number, jsonPath: .status.acceptanceRate, priority: 0}
    - {name: Speedup, type: number, jsonPath: .status.speedup, priority: 0}
    - {name: Revision, type: string, jsonPath: .status.stableRevision, priority: 0}
    - {name: Canary, type: string, jsonPath: .status.canaryRevision, priority: 1}
    - {name: Replicas, type: integer, jsonPath: .status.readyReplicas, priority: 1}
    - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason', priority: 1}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp, priority: 0}
    schema:
      openAPIV3Schema:
        type: object
        description: A language model served with speculative decoding, adaptive draft depth and canary rollouts.
        required: [spec]
        properties:
          apiVersion: {type: string}
          kind: {type: string}
          metadata: {type: object}
          spec:
            properties:
              replicas: {default: 1, description: The number of copies of the model that serve. Each has one pod for each
                  pipeline stage., maximum: 1000, minimum: 0, type: integer}
              gpus: {description: 'The GPUs in each pod. More than one uses tensor parallelism, and 0 runs on CPU. Default:
                  1.', maximum: 128, minimum: 0, type: integer}
              tensorParallel: {maximum: 128, minimum: 1, type: integer, description: 'The tensor-parallel ranks in each pod,
                  for use with `gpus: 0`. Defaults to one for each GPU, and to 1 on CPU.'}
              pipelineParallel: {description: 'The pipeline stages in each replica. Each is a pod, and they start, restart,
                  roll out and drain together. Default: 1.', maximum: 64, minimum: 1, type: integer}
              image: {maxLength: 512, pattern: ^\S+$, type: string, description: 'The runtime''s image. Defaults to the chart''s
                  CUDA image or, with `gpus: 0`, its CPU image.'}
              model:
                properties:
                  name:
                    description: A Hugging Face hub name, a path in a mounted volume, `s3://BUCKET/FOLDER` or `oci://REGISTRY/REPOSITORY:TAG`.
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - {message: 'must be a Hugging Face hub name such as owner/model, a path in a mounted volume such as /models/chat,
                        s3://BUCKET/FOLDER or oci://REGISTRY/REPOSITORY:TAG, written with letters, digits and _ . / + = -
                        only', rule: 'self.matches(''^([A-Za-z0-9_/][A-Za-z0-9_./+=-]*|s3://[a-z0-9][a-z0-9.-]+(/[A-Za-z0-9_./+=:-]*)?|oci://[A-Za-z0-9.-]+(:[0-9]+)?/[a-z0-9][a-z0-9._/-]*(:[A-Za-z0-9_][A-Za-z0-9_.-]*)?(@sha256:[0-9a-f]{64})?)$'')'}
                  revision: {maxLength: 128, pattern: '^[A-Za-z0-9_][A-Za-z0-9_./:-]*$', type: string, description: 'The model''s
                      commit on the hub or in its store. Without it, later pods are pinned to what the first loaded.'}
                  adapter:
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - {message: 'must be a Hugging Face hub name such as owner/model, a path in a mounted volume such as /models/chat,
                        s3://BUCKET/FOLDER or oci://REGISTRY/REPOSITORY:TAG, written with letters, digits and _ . / + = -
                        only', rule: 'self.matches(''^([A-Za-z0-9_/][A-Za-z0-9_./+=-]*|s3://[a-z0-9][a-z0-9.-]+(/[A-Za-z0-9_./+=:-]*)?|oci://[A-Za-z0-9.-]+(:[0-9]+)?/[a-z0-9][a-z0-9._/-]*(:[A-Za-z0-9_][A-Za-z0-9_.-]*)?(@sha256:[0-9a-f]{64})?)$'')'}
                    description: A PEFT LoRA adapter that is merged into the weights while loading. It is named as a model
                      is.
                  adapterRevision: {maxLength: 128, pattern: '^[A-Za-z0-9_][A-Za-z0-9_./:-]*$', type: string, description: 'The
                      adapter''s commit. Without it, later pods are pinned as for `revision`.'}
                  servedNames:
                    description: More names that a request may give as its `model`. The resource's name always works, and
                      so does giving none.
                    items: {maxLength: 253, pattern: '^[A-Za-z0-9_][A-Za-z0-9_./:@+-]*$', type: string}
                    maxItems: 32
                    type: array
                  chatTemplate: {maxLength: 32000, minLength: 1, type: string, description: 'A Jinja chat template to use
                      instead of the model''s: its text, or its path in a mounted volume.'}
                  weights:
                    description: '`checkpoint` keeps the weights as they are stored. `fp8` and `int8` quantise them while
                      loading. `int8` rounds the activations too, and needs `gpus: 0` and an unquantised checkpoint. Default:
                      "checkpoint".'
                    enum: [checkpoint, fp8, int8]
                    type: string
                  activations:
                    enum: [bf16, fp8]
                    type: string
                    description: The inputs of matrix products. `fp8` needs FP8 weights. Defaults to what the checkpoint declares
                      on a GPU that multiplies FP8, and to `bf16` elsewhere.
                  kvCache:
                    properties:
                      dtype:
                        enum: [fp8, bf16, int8]
                        type: string
                        description: 'The data type in which keys and values are stored. Defaults to `fp8`, or with `int8`
                          weights to `int8`, which needs `gpus: 0`.'
                      size:
                        pattern: ^[0-9]{1,19}(\.[0-9]{1,9})?(Ki|Mi|Gi|Ti|k|M|G|T)?$
                        x-kubernetes-int-or-string: true
                        description: The size of the KV cache in each rank. By default it is sized from the free memory.
                        x-kubernetes-validations:
                        - {message: must not be negative, rule: type(self) == string || self >= 0}
                      swapSize:
                        pattern: ^[0-9]{1,19}(\.[0-9]{1,9})?(Ki|Mi|Gi|Ti|k|M|G|T)?$
                        x-kubernetes-int-or-string: true
                        description: The host memory that preempted requests are swapped to. With 0 they are recomputed instead.
                          Defaults to 4Gi on a GPU and 0 on CPU.
                        x-kubernetes-validations:
                        - {message: must not be negative, rule: type(self) == string || self >= 0}
                    type: object
                    description: The settings of the paged KV cache.
                  maxContext: {maximum: 16777216, minimum: 2, type: integer, description: The most tokens in a prompt and
                      its response together. Defaults to the model's own limit.}
                  hubTokenSecretRef:
                    properties:
                      name: {description: The name of a Secret in the resource's namespace., maxLength: 253, pattern: '^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$',
                        type: string}
                      key: {description: The key in that Secret that holds the value., maxLength: 253, pattern: '^[-._A-Za-z0-9]+$',
                        type: string}
                    required: [name, key]
                    type: object
                    description: A Hugging Face token, for gated and private models.
                  s3SecretRef:
                    properties:
                      name: {description: The name of a Secret in the resource's namespace., maxLength: 253, pattern: '^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$',
                        type: string}
                    required: [name]
                    type: object
                    description: 'Credentials for every `s3://` name: `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`, and
                      if needed `AWS_ENDPOINT_URL`, `AWS_DEFAULT_REGION` and `AWS_SESSION_TOKEN`. Without it, the pod''s own
                      identity is used.'
                  registrySecretRef:
                    properties:
                      name: {description: The name of a Secret in the resource's namespace., maxLength: 253, pattern: '^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$',
                        type: string}
                    required: [name]
                    type: object
                    description: 'Credentials for every `oci://` name: a `kubernetes.io/dockerconfigjson` Secret, as for pulling
                      images.'
                  cacheClaim: {maxLength: 253, pattern: '^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$', type: string, description: 'A
                      PersistentVolumeClaim that keeps downloads and compiled kernels. For pods on several nodes, it must
                      be ReadWriteMany.'}
                required: [name]
                type: object
                x-kubernetes-validations:
                - {message: adapterRevision needs an adapter, rule: has(self.adapter) || !has(self.adapterRevision)}
                - {message: 'int8 weights come with int8 activations: leave activations out', rule: 'self.?weights.orValue('''')
                    != ''int8'' || !has(self.activations)'}
                description: The model to serve.
              speculation:
                properties:
                  drafters:
                    items:
                      properties:
                        type:
                          description: '`suffix` looks up repeated text. `model` is a small draft model with the same tokenizer.
                            `mtp` is the model''s own multi-token prediction layer. `medusa`, `eagle3`, `dflash` and `recurrent`
                            are draft heads on the target model.'
                          enum: [model, medusa, eagle3, dflash, recurrent, suffix, mtp]
                          type: string
                        name:
                          maxLength: 512
                          type: string
                          x-kubernetes-validations:
                          - {message: 'must be a Hugging Face hub name such as owner/model, a path in a mounted volume such
                              as /models/chat, s3://BUCKET/FOLDER or oci://REGISTRY/REPOSITORY:TAG, written with letters,
                              digits and _ . / + = - only', rule: 'self.matches(''^([A-Za-z0-9_/][A-Za-z0-9_./+=-]*|s3://[a-z0-9][a-z0-9.-]+(/[A-Za-z0-9_./+=:-]*)?|oci://[A-Za-z0-9.-]+(:[0-9]+)?/[a-z0-9][a-z0-9._/-]*(:[A-Za-z0-9_][A-Za-z0-9_.-]*)?(@sha256:[0-9a-f]{64})?)$'')'}
                          description: The draft model or the heads, named as in `model.name`.
                        revision: {maxLength: 128, pattern: '^[A-Za-z0-9_][A-Za-z0-9_./:-]*$', type: string, description: 'The
                            drafter''s commit, as in `model.revision`.'}
                      required: [type]
                      type: object
                      x-kubernetes-validations:
                      - {message: a drafter of type model or medusa or eagle3 or dflash or recurrent needs a name, rule: 'self.type
                          in [''suffix'', ''mtp''] || has(self.name)'}
                      - {message: a drafter of type suffix or mtp takes no name or revision, rule: '!(self.type in [''suffix'',
                          ''mtp'']) || !(has(self.name) || has(self.revision))'}
                    maxItems: 4
                    minItems: 1
                    type: array
                    description: 'The drafters that propose draft tokens. Defaults to `suffix`, and `mtp` too if the model''s
                      files have such a layer and there is no pipeline. To turn speculation off, set `allowedK: [0]`.'
                  allowedK:
                    default: [0, 1, 3, 5]
                    description: The values of K, the maximum draft depth, that the operator may choose from. A single value
                      pins K. Several values must include 0.
                    items: {maximum: 15, minimum: 0, type: integer}
                    maxItems: 16
                    minItems: 1
                    type: array
                    x-kubernetes-validations:
                    - {message: several values must include 0, rule: size(self) == 1 || 0 in self}
                    - {message: values must not repeat, rule: 'self.all(k, self.exists_one(j, j == k))'}
                  minAcceptance: {default: 0.25, description: 'Below this acceptance rate, a request drafts at most one token
                      ahead, and the operator lowers K.', maximum: 1, minimum: 0, type: number}
                  pool:
                    properties:
                      model:
                        properties:
                          name:
                            description: The draft model, named as in `model.name`. It must have the same tokenizer as the
                              target model.
                            maxLength: 512
                            type: string
                            x-kubernetes-validations:
                            - {message: 'must be a Hugging Face hub name such as owner/model, a path in a mounted volume such
                                as /models/chat, s3://BUCKET/FOLDER or oci://REGISTRY/REPOSITORY:TAG, written with letters,
                                digits and _ . / + = - only', rule: 'self.matches(''^([A-Za-z0-9_/][A-Za-z0-9_./+=-]*|s3://[a-z0-9][a-z0-9.-]+(/[A-Za-z0-9_./+=:-]*)?|oci://[A-Za-z0-9.-]+(:[0-9]+)?/[a-z0-9][a-z0-9._/-]*(:[A-Za-z0-9_][A-Za-z0-9_.-]*)?(@sha256:[0-9a-f]{64})?)$'')'}
                          revision: {maxLength: 128, pattern: '^[A-Za-z0-9_][A-Za-z0-9_./:-]*$', type: string, description: 'The
                              draft model''s commit, as in `model.revision`.'}
                          weights:
                            description: 'As `model.weights`, for the draft model. `int8` needs a pool on CPU. Default: "fp8".'
                            enum: [checkpoint, fp8, int8]
                            type: string
                          activations:
                            enum: [bf16, fp8]
                            type: string
                            description: As `model.activations`, for the draft model. It does not follow the target model's.
                          kvCacheSize:
                            pattern: ^[0-9]{1,19}(\.[0-9]{1,9})?(Ki|Mi|Gi|Ti|k|M|G|T)?$
                            x-kubernetes-int-or-string: true
                            description: The size of the KV cache in each rank. By default it is sized from the free memory.
                            x-kubernetes-validations:
                            - {message: must not be negative, rule: type(self) == string || self >= 0}
                          maxContext: {maximum: 16777216, minimum: 2, type: integer, description: 'The longest request, in
                              tokens, that the pool drafts for. Defaults to the draft model''s own limit.'}
                        required: [name]
                        type: object
                        x-kubernetes-validations:
                        - {message: 'int8 weights come with int8 activations: leave activations out', rule: 'self.?weights.orValue('''')
                            != ''int8'' || !has(self.activations)'}
                        description: The draft model.
                      replicas: {default: 1, description: The number of replicas of the draft model. Each serves all replicas
                          of the target model., maximum: 100, minimum: 0, type: integer}
                      gpus: {maximum: 128, minimum: 0, type: integer, description: 'The GPUs in each pool pod. Defaults to
                          one for each rank, or to 0 if the target model runs on CPU.'}
                      tensorParallel: {maximum: 128, minimum: 1, type: integer, description: 'The tensor-parallel ranks in
                          each pool pod. Defaults to one for each GPU, and to 1 on CPU.'}
                      pipelineParallel: {description: 'The pipeline stages in each replica of the pool. Each stage is a pod.
                          Default: 1.', maximum: 64, minimum: 1, type: integer}
                      maxNumSeqs: {maximum: 1024, minimum: 1, type: integer, description: 'The most requests that a replica
                          of the pool drafts for at once. Defaults to 512 on a GPU, or 128 if it has under 32Gi, and to 32
                          on CPU.'}
                      maxNumBatchedTokens: {maximum: 8192, minimum: 32, type: integer, description: 'The most tokens in one
                          step of the pool. Defaults to 2048 on a GPU and 96 on CPU, and grows with a higher `maxNumSeqs`.'}
                      resources:
                        properties:
                          requests:
                            additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([KMGTPE]i|[numkMGTPE]|[eE][0-9]+)?$', x-kubernetes-preserve-unknown-fields: true}
                            description: The resources to request, as in a container.
                            type: object
                          limits:
                            additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([KMGTPE]i|[numkMGTPE]|[eE][0-9]+)?$', x-kubernetes-preserve-unknown-fields: true}
                            description: The resource limits, as in a container.
                            type: object
                        type: object
                        description: The pool container's resources. In other respects the pool's pods follow `image` and
                          `podTemplate`.
                      nodeSelector:
                        additionalProperties: {type: string}
                        description: Replaces the node selector and the affinity of `podTemplate`, to run the pool on other
                          hardware.
                        type: object
                    required: [model]
                    type: object
                    x-kubernetes-validations:
                    - {message: 'each GPU is a rank: leave tensorParallel out, or set gpus to 0', rule: '!has(self.tensorParallel)
                        || !has(self.gpus) || self.gpus in [0, self.tensorParallel]'}
                    - {message: 'maxNumBatchedTokens must be at least maxNumSeqs, since each sequence takes a token in every
                        step', rule: '!has(self.maxNumSeqs) || !has(self.maxNumBatchedTokens) || self.maxNumBatchedTokens
                        >= self.maxNumSeqs'}
                    description: A draft model on pods of its own, used as well as `drafters`. While it is down, the target
                      model goes on serving the same responses.
                  learning:
                    properties:
                      excludedKeys:
                        default: []
                        description: The fingerprints of API keys whose requests are never learned from, as `specfleet fingerprint`
                          prints them. A change to this list discards the learned drafter.
                        items: {maxLength: 8, pattern: '^[0-9a-f]{8}$', type: string}
                        maxItems: 256
                        type: array
                    type: object
                    description: With `{}`, one replica learns a drafter from live traffic whenever that pays, and all replicas
                      use it. The drafter holds traces of users' text. Adding or removing this restarts no pod, and changes
                      no response.
                type: object
                default: {}
                description: The settings of speculative decoding.
              maxNumSeqs: {maximum: 1024, minimum: 1, type: integer, description: 'The most responses that a replica generates
                  at once. Defaults to 512 on a GPU, or 128 if it has under 32Gi, and to 32 on CPU.'}
              maxNumBatchedTokens: {maximum: 8192, minimum: 32, type: integer, description: 'The most tokens in one step,
                  draft tokens included. Defaults to 2048 on a GPU and 96 on CPU, and grows with a higher `maxNumSeqs`.'}
              maxQueue: {maximum: 1048576, minimum: 1, type: integer, description: 'How many requests may wait in each pod
                  before it responds with 429. Defaults to twice `maxNumSeqs`, and to at least 256.'}
              slo:
                properties:
                  timePerToken:
                    properties:
                      percentile: {default: 99, description: The percentage of samples that must be within the limit., exclusiveMaximum: true,
                        minimum: 50, type: number, maximum: 100}
                      limit:
                        description: The longest acceptable time.
                        maxLength: 48
                        pattern: ^([0-9]{1,5}(\.[0-9]{1,6})?(ms|s|m|h)){1,3}$
                        type: string
                        x-kubernetes-validations:
                        - {message: must be longer than zero, rule: duration(self) > duration('0s')}
                    required: [limit]
                    type: object
                    description: The time between two chunks of a response, divided by the tokens in the chunk. Pods size
                      their steps to fit.
                  timeToFirstToken:
                    properties:
                      percentile: {default: 99, description: The percentage of samples that must be within the limit., exclusiveMaximum: true,
                        minimum: 50, type: number, maximum: 100}
                      limit:
                        description: The longest acceptable time.
                        maxLength: 48
                        pattern: ^([0-9]{1,5}(\.[0-9]{1,6})?(ms|s|m|h)){1,3}$
                        type: string
                        x-kubernetes-validations:
                        - {message: must be longer than zero, rule: duration(self) > duration('0s')}
                    required: [limit]
                    type: object
                    description: 'The time from a request''s arrival to its first token. It also turns on admission control:
                      see `onOverload`.'
                  requestLatency:
                    properties:
                      percentile: {default: 99, description: The percentage of samples that must be within the limit., exclusiveMaximum: true,
                        minimum: 50, type: number, maximum: 100}
                      limit:
                        description: The longest acceptable time.
                        maxLength: 48
                        pattern: ^([0-9]{1,5}(\.[0-9]{1,6})?(ms|s|m|h)){1,3}$
                        type: string
                        x-kubernetes-validations:
                        - {message: must be longer than zero, rule: duration(self) > duration('0s')}
                    required: [limit]
                    type: object
                    description: The time from a request's arrival to its last token.
                  errorRate: {maxLength: 48, pattern: '^[0-9]{1,2}(\.[0-9]{1,6})?%$', type: string, description: 'The share
                      of requests that may fail. Cancellations and 4xx responses, including 429, do not count.'}
                  onBreach:
                    default: Rollback
                    description: '`Rollback` rejects a revision that breaches the SLO. `Pause` takes it out of traffic and
                      keeps its pods. `Observe` only reports the breach.'
                    enum: [Rollback, Pause, Observe]
                    type: string
                  onOverload:
                    default: Shed
                    description: '`Shed` responds with 429 to a request that would miss `timeToFirstToken` because of other
                      requests. `Queue` serves it late.'
                    enum: [Shed, Queue]
                    type: string
                type: object
                default: {}
                description: The objectives that a revision must meet. Without any, a canary is only compared with the stable
                  revision.
              rollout:
                properties:
                  steps:
                    items: {maximum: 100, minimum: 0, type: integer}
                    maxItems: 20
                    minItems: 1
                    type: array
                    description: The canary's percentage of the traffic at each step. Without a gateway, it is rounded to
                      whole pods. At a step of 0, which needs a gateway, it gets only copies of requests. Defaults to `[0,
                      10, 50, 100]` with a gateway, and to `[10, 50, 100]` without.
                    x-kubernetes-validations:
                    - {message: steps must not decrease, rule: self.isSorted()}
                  stepDuration: {default: 60s, description: 'How long each step is analysed, from the time that its pods are
                      ready.', maxLength: 48, pattern: '^([0-9]{1,5}(\.[0-9]{1,6})?(ms|s|m|h)){1,3}$', type: string}
                  maxSurge: {default: 1, description: 'How many replicas may run above `replicas`. Replicas that are kept
                      warm count, and draft pools do not.', maximum: 1000, minimum: 0, type: integer}
                  maxUnavailable: {default: 0, description: How many replicas fewer than `replicas` may serve during a rollout.,
                    maximum: 1000, minimum: 0, type: integer}
                  progressDeadline:
                    default: 30m
                    description: How long to wait for the next pod to get a node and become ready before reporting `Stalled`.
                    maxLength: 48
                    pattern: ^([0-9]{1,5}(\.[0-9]{1,6})?(ms|s|m|h)){1,3}$
                    type: string
                    x-kubernetes-validations:
                    - {message: must be longer than zero, rule: duration(self) > duration('0s')}
                  keepWarm: {default: 10m, description: 'How long the previous revision''s pods stay loaded, without traffic,
                      after a promotion.', maxLength: 48, pattern: '^([0-9]{1,5}(\.[0-9]{1,6})?(ms|s|m|h)){1,3}$', type: string}
                  watchWindow: {default: 1h, description: How long a breach still rolls back a promoted revision. Only time
                      with traffic counts., maxLength: 48, pattern: '^([0-9]{1,5}(\.[0-9]{1,6})?(ms|s|m|h)){1,3}$', type: string}
                  drainTimeout: {default: 5m, description: How long a pod that has left the Service may take to finish its
                      requests., maxLength: 48, pattern: '^([0-9]{1,5}(\.[0-9]{1,6})?(ms|s|m|h)){1,3}$', type: string}
                  nameGrace: {default: 10m, description: 'A revision that drops a model name or an API key, or switches TLS,
                      is held for this long after the last request that it would lock out. `0s` turns that off.', maxLength: 48,
                    pattern: '^([0-9]{1,5}(\.[0-9]{1,6})?(ms|s|m|h)){1,3}$', type: string}
                  probes:
                    properties:
                      prompts:
                        default: [Here is a short history of the printing press., 'def merge_sort(items):']
                        description: The prompts to send, in turn. Anyone who can read the Job can see them.
                        items: {maxLength: 2000, minLength: 1, type: string}
                        maxItems: 10
                        minItems: 1
                        type: array
                      maxTokens: {default: 64, description: The number of tokens in each response., maximum: 4096, minimum: 2,
                        type: integer}
                      after: {default: 15s, description: How long a ready canary goes without traffic before the probes start.,
                        maxLength: 48, pattern: '^([0-9]{1,5}(\.[0-9]{1,6})?(ms|s|m|h)){1,3}$', type: string}
                    type: object
                    description: Synthetic requests for a canary that gets no traffic. `{}` turns them on.
                type: object
                x-kubernetes-validations:
                - {message: maxSurge and maxUnavailable cannot both be 0, rule: 'self.?maxSurge.orValue(1) + self.?maxUnavailable.orValue(0)
                    > 0'}
                default: {}
                description: How a new revision replaces the stable one.
              disruptionBudget:
                properties:
                  enabled: {default: true, description: 'Whether the operator creates it. Turn it off if you have your own,
                      because Kubernetes evicts no pod that two budgets cover.', type: boolean}
                  maxUnavailable: {default: 1, description: How many serving replicas node drains may evict at once., maximum: 1000,
                    minimum: 0, type: integer}
                type: object
                default: {}
                description: The PodDisruptionBudget over the serving pods.
              networkPolicy:
                properties:
                  enabled: {default: true, description: 'Whether the operator creates them. They admit only the deployment''s
                      pods, the operator and the chart''s scrapers. Turn them off to use your own.', type: boolean}
                type: object
                default: {}
                description: The NetworkPolicies that keep other pods from reaching draft pools, and runtime pods behind a
                  gateway.
              apiKeySecretRef:
                properties:
                  name: {description: The name of a Secret in the resource's namespace., maxLength: 253, pattern: '^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$',
                    type: string}
                  key: {description: The key in that Secret that holds the value., maxLength: 253, pattern: '^[-._A-Za-z0-9]+$',
                    type: string}
                required: [name, key]
                type: object
                description: The API keys, separated by newlines or commas. A request must give one as its bearer token. By
                  default none is needed.
              tlsSecretRef:
                properties:
                  name: {description: The name of a Secret in the resource's namespace., maxLength: 253, pattern: '^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$',
                    type: string}
                required: [name]
                type: object
                description: A `kubernetes.io/tls` Secret for the `http` and `grpc` ports. Running pods pick up a renewed
                  certificate.
              allowedOrigins:
                description: The origins whose pages may call the API from a browser, such as `https://app.example`, or `*`
                  for any. By default there are none.
                items: {maxLength: 300, pattern: '^(\*|[a-z][-+.a-z0-9]*://([-._a-z0-9]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?)$',
                  type: string}
                maxItems: 64
                type: array
              gateway:
                properties:
                  redaction:
                    description: What is removed from prompts. `PersonalData` includes secrets. It has no default, because
                      it changes prompts.
                    enum: [Secrets, PersonalData, None]
                    type: string
                  names: {default: true, description: 'Whether `PersonalData` includes the names of people and places. If
                      so, the model cannot tell, for example, which country a question is about.', type: boolean}
                  fallbacks:
                    default: []
                    description: The servers that get the requests, in this order, while the deployment's own pods fail or
                      are slow.
                    items:
                      properties:
                        url: {description: 'The base URL of an OpenAI-compatible server, such as another deployment, cluster
                            or region.', maxLength: 512, pattern: '^https?://([A-Za-z0-9]([-.A-Za-z0-9]*[A-Za-z0-9.])?|\[(([0-9A-Fa-f]{1,4}:){7}[0-9A-Fa-f]{1,4}|([0-9A-Fa-f]{1,4}(:[0-9A-Fa-f]{1,4}){0,5})?::([0-9A-Fa-f]{1,4}(:[0-9A-Fa-f]{1,4}){0,5})?)\])(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?(/[-A-Za-z0-9._~/]*)?$',
                          type: string}
                        apiKeySecretRef:
                          properties:
                            name: {description: The name of a Secret in the resource's namespace., maxLength: 253, pattern: '^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$',
                              type: string}
                            key: {description: The key in that Secret that holds the value., maxLength: 253, pattern: '^[-._A-Za-z0-9]+$',
                              type: string}
                          required: [name, key]
                          type: object
                          description: The API key for that server. A client's own key is never sent there.
                        model: {maxLength: 253, pattern: '^[A-Za-z0-9_][A-Za-z0-9_./:@+-]*$', type: string, description: The
                            model to request from that server. Defaults to the one that the client named.}
                        grpcPort: {maximum: 65535, minimum: 1, type: integer, description: 'The server''s gRPC port. Defaults
                            to the one that its `/health` reports. Without either, it gets no gRPC calls.'}
                      required: [url]
                      type: object
                    maxItems: 8
                    type: array
                  replicas: {default: 2, description: The number of gateway pods., maximum: 100, minimum: 1, type: integer}
                  image: {maxLength: 512, pattern: ^\S+$, type: string, description: 'The gateway''s image. Defaults to the
                      chart''s, and then changes when the chart is upgraded.'}
                  resources:
                    properties:
                      requests:
                        additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([KMGTPE]i|[numkMGTPE]|[eE][0-9]+)?$', x-kubernetes-preserve-unknown-fields: true}
                        default: {}
                        description: The resources to request, as in a container.
                        type: object
                      limits:
                        additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([KMGTPE]i|[numkMGTPE]|[eE][0-9]+)?$', x-kubernetes-preserve-unknown-fields: true}
                        default: {}
                        description: The resource limits, as in a container.
                        type: object
                    type: object
                    default: {}
                    description: The gateway container's resources. By default it requests 250m of CPU and 256Mi, or 768Mi
                      if it redacts names.
                  nodeSelector:
                    additionalProperties: {type: string}
                    default: {}
                    description: The node selector of the gateway's pods.
                    type: object
                  tolerations:
                    default: []
                    description: The tolerations of the gateway's pods.
                    items:
                      properties:
                        key: {type: string, description: The key of the taint.}
                        operator:
                          enum: [Equal, Exists]
                          type: string
                          description: How the taint's value is matched.
                        value: {type: string, description: The value of the taint.}
                        effect:
                          enum: [NoSchedule, PreferNoSchedule, NoExecute]
                          type: string
                          description: The effect of the taint.
                      type: object
                    maxItems: 32
                    type: array
                required: [redaction]
                type: object
                description: Puts Envoy and a router between the Service and the pods, for redaction, routing, exact weights
                  and fallbacks.
              telemetry:
                properties:
                  otlpEndpoint: {maxLength: 512, pattern: '^https?://([A-Za-z0-9]([-.A-Za-z0-9]*[A-Za-z0-9.])?|\[(([0-9A-Fa-f]{1,4}:){7}[0-9A-Fa-f]{1,4}|([0-9A-Fa-f]{1,4}(:[0-9A-Fa-f]{1,4}){0,5})?::([0-9A-Fa-f]{1,4}(:[0-9A-Fa-f]{1,4}){0,5})?)\])(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?(/[-A-Za-z0-9._~/]*)?$',
                    type: string, description: 'The base URL of an OTLP collector, such as `http://collector.observability:4318`.'}
                  otlpProtocol:
                    enum: [http/protobuf, grpc]
                    type: string
                    description: The protocol that the collector speaks at that URL. Defaults to `http/protobuf`.
                  headersSecretRef:
                    properties:
                      name: {description: The name of a Secret in the resource's namespace., maxLength: 253, pattern: '^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$',
                        type: string}
                      key: {description: The key in that Secret that holds the value., maxLength: 253, pattern: '^[-._A-Za-z0-9]+$',
                        type: string}
                    required: [name, key]
                    type: object
                    description: Headers to send to the collector, written as `name=value,name=value`.
                  traceRatio: {maximum: 1, minimum: 0, type: number, description: 'The share of new traces that is sampled,
                      by default all. A request with a `traceparent` follows its caller.'}
                  riskScore: {description: 'Whether each response gets a hallucination-risk score. Default: true.', type: boolean}
                type: object
                description: What runtime and gateway pods export, besides their Prometheus metrics.
              golden:
                properties:
                  configMap:
                    properties:
                      name: {description: The name of a ConfigMap in the resource's namespace., maxLength: 253, pattern: '^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$',
                        type: string}
                      key: {description: 'The key that holds the cases, as JSON Lines or CSV.', maxLength: 253, pattern: '^\.?[-_A-Za-z0-9][-._A-Za-z0-9]*$',
                        type: string}
                      baselineKey: {maxLength: 253, pattern: '^\.?[-_A-Za-z0-9][-._A-Za-z0-9]*$', type: string, description: 'A
                          key that holds responses from `specfleet eval --record`. Without it, a canary is compared with the
                          stable revision.'}
                    required: [name, key]
                    type: object
                    description: Your own cases. Defaults to the starter set.
                  tolerance: {default: 0%, description: The share of cases that may fail., maxLength: 48, pattern: '^[0-9]{1,2}(\.[0-9]{1,6})?%$',
                    type: string}
                  minSimilarity: {default: 0.5, description: 'How similar a response must be to the baseline''s, in a case
                      that expects nothing else. Use 0 to allow a change of model.', maximum: 1, minimum: 0, type: number}
                  maxTokens: {default: 64, description: 'The most tokens in a response, for a case that sets no limit of its
                      own.', maximum: 32768, minimum: 1, type: integer}
                  concurrency: {default: 2, description: How many cases are sent at once., maximum: 64, minimum: 1, type: integer}
                  completions: {default: false, description: 'Whether prompts go to `/v1/completions`, for a model that has
                      no chat template.', type: boolean}
                  schedule: {default: 0 3 * * *, description: 'When the stable revision is checked, as a cron schedule in
                      UTC.', maxLength: 100, pattern: '^(@(hourly|daily|midnight|weekly|monthly)|[-0-9A-Za-z*/,?]+( +[-0-9A-Za-z*/,?]+){4})$',
                    type: string}
                type: object
                description: Checks the model's responses before a canary gets traffic, and nightly. `{}` uses the starter
                  set of cases.
              resources:
                properties:
                  requests:
                    additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([KMGTPE]i|[numkMGTPE]|[eE][0-9]+)?$', x-kubernetes-preserve-unknown-fields: true}
                    description: The resources to request, as in a container.
                    type: object
                  limits:
                    additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([KMGTPE]i|[numkMGTPE]|[eE][0-9]+)?$', x-kubernetes-preserve-unknown-fields: true}
                    description: The resource limits, as in a container.
                    type: object
                type: object
                description: The runtime container's resources. `gpus` sets the GPU limit. On CPU, the `cpu` limit sets the
                  thread count. Unless they are given, `memory` and `ephemeral-storage` are requested as the model needs them.
              podTemplate:
                description: A pod template that is applied last, as a strategic merge patch. Specfleet's container is named
                  `runtime`.
                type: object
                properties:
                  metadata:
                    type: object
                    properties:
                      labels:
                        type: object
                        additionalProperties: {type: string}
                      annotations:
                        type: object
                        additionalProperties: {type: string}
                  spec:
                    type: object
                    properties:
                      activeDeadlineSeconds: {type: integer}
                      affinity:
                        type: object
                        properties:
                          nodeAffinity:
                            type: object
                            properties:
                              preferredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  properties:
                                    preference:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchFields:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                    weight: {type: integer}
                              requiredDuringSchedulingIgnoredDuringExecution:
                                type: object
                                properties:
                                  nodeSelectorTerms:
                                    type: array
                                    items:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchFields:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                          podAffinity:
                            type: object
                            properties:
                              preferredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  properties:
                                    podAffinityTerm:
                                      type: object
                                      properties:
                                        labelSelector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        matchLabelKeys:
                                          type: array
                                          items: {type: string}
                                        mismatchLabelKeys:
                                          type: array
                                          items: {type: string}
                                        namespaceSelector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        namespaces:
                                          type: array
                                          items: {type: string}
                                        topologyKey: {type: string}
                                    weight: {type: integer}
                              requiredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  properties:
                                    labelSelector:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchLabels:
                                          type: object
                                          additionalProperties: {type: string}
                                    matchLabelKeys:
                                      type: array
                                      items: {type: string}
                                    mismatchLabelKeys:
                                      type: array
                                      items: {type: string}
                                    namespaceSelector:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchLabels:
                                          type: object
                                          additionalProperties: {type: string}
                                    namespaces:
                                      type: array
                                      items: {type: string}
                                    topologyKey: {type: string}
                          podAntiAffinity:
                            type: object
                            properties:
                              preferredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  properties:
                                    podAffinityTerm:
                                      type: object
                                      properties:
                                        labelSelector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        matchLabelKeys:
                                          type: array
                                          items: {type: string}
                                        mismatchLabelKeys:
                                          type: array
                                          items: {type: string}
                                        namespaceSelector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        namespaces:
                                          type: array
                                          items: {type: string}
                                        topologyKey: {type: string}
                                    weight: {type: integer}
                              requiredDuringSchedulingIgnoredDuringExecution:
                                type: array
                                items:
                                  type: object
                                  properties:
                                    labelSelector:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchLabels:
                                          type: object
                                          additionalProperties: {type: string}
                                    matchLabelKeys:
                                      type: array
                                      items: {type: string}
                                    mismatchLabelKeys:
                                      type: array
                                      items: {type: string}
                                    namespaceSelector:
                                      type: object
                                      properties:
                                        matchExpressions:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              key: {type: string}
                                              operator: {type: string}
                                              values:
                                                type: array
                                                items: {type: string}
                                        matchLabels:
                                          type: object
                                          additionalProperties: {type: string}
                                    namespaces:
                                      type: array
                                      items: {type: string}
                                    topologyKey: {type: string}
                      automountServiceAccountToken: {type: boolean}
                      containers:
                        type: array
                        items:
                          type: object
                          properties:
                            args:
                              type: array
                              items: {type: string}
                            command:
                              type: array
                              items: {type: string}
                            env:
                              type: array
                              items:
                                type: object
                                properties:
                                  name: {type: string}
                                  value: {type: string}
                                  valueFrom:
                                    type: object
                                    properties:
                                      configMapKeyRef:
                                        type: object
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                      fieldRef:
                                        type: object
                                        properties:
                                          apiVersion: {type: string}
                                          fieldPath: {type: string}
                                      fileKeyRef:
                                        type: object
                                        properties:
                                          key: {type: string}
                                          optional: {type: boolean}
                                          path: {type: string}
                                          volumeName: {type: string}
                                      resourceFieldRef:
                                        type: object
                                        properties:
                                          containerName: {type: string}
                                          divisor: {x-kubernetes-preserve-unknown-fields: true}
                                          resource: {type: string}
                                      secretKeyRef:
                                        type: object
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                required: [name]
                            envFrom:
                              type: array
                              items:
                                type: object
                                properties:
                                  configMapRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                                  prefix: {type: string}
                                  secretRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                            image: {type: string}
                            imagePullPolicy: {type: string}
                            lifecycle:
                              type: object
                              properties:
                                postStart:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                        protocol: {type: string}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      properties:
                                        seconds: {type: integer}
                                    tcpSocket:
                                      type: object
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                preStop:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                        protocol: {type: string}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      properties:
                                        seconds: {type: integer}
                                    tcpSocket:
                                      type: object
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                stopSignal: {type: string}
                            livenessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer}
                                grpc:
                                  type: object
                                  properties:
                                    mode: {type: string}
                                    port: {type: integer}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    protocol: {type: string}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer}
                                periodSeconds: {type: integer}
                                successThreshold: {type: integer}
                                tcpSocket:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer}
                                timeoutSeconds: {type: integer}
                            name: {type: string}
                            ports:
                              type: array
                              items:
                                type: object
                                properties:
                                  containerPort: {type: integer}
                                  hostIP: {type: string}
                                  hostPort: {type: integer}
                                  name: {type: string}
                                  protocol: {type: string}
                                required: [containerPort]
                            readinessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer}
                                grpc:
                                  type: object
                                  properties:
                                    mode: {type: string}
                                    port: {type: integer}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    protocol: {type: string}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer}
                                periodSeconds: {type: integer}
                                successThreshold: {type: integer}
                                tcpSocket:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer}
                                timeoutSeconds: {type: integer}
                            resizePolicy:
                              type: array
                              items:
                                type: object
                                properties:
                                  resourceName: {type: string}
                                  restartPolicy: {type: string}
                            resources:
                              type: object
                              properties:
                                claims:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      request: {type: string}
                                limits:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                                requests:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                            restartPolicy: {type: string}
                            restartPolicyRules:
                              type: array
                              items:
                                type: object
                                properties:
                                  action: {type: string}
                                  exitCodes:
                                    type: object
                                    properties:
                                      operator: {type: string}
                                      values:
                                        type: array
                                        items: {type: integer}
                            securityContext:
                              type: object
                              properties:
                                allowPrivilegeEscalation: {type: boolean}
                                appArmorProfile:
                                  type: object
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                capabilities:
                                  type: object
                                  properties:
                                    add:
                                      type: array
                                      items: {type: string}
                                    drop:
                                      type: array
                                      items: {type: string}
                                privileged: {type: boolean}
                                procMount: {type: string}
                                readOnlyRootFilesystem: {type: boolean}
                                runAsGroup: {type: integer}
                                runAsNonRoot: {type: boolean}
                                runAsUser: {type: integer}
                                seLinuxOptions:
                                  type: object
                                  properties:
                                    level: {type: string}
                                    role: {type: string}
                                    type: {type: string}
                                    user: {type: string}
                                seccompProfile:
                                  type: object
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                windowsOptions:
                                  type: object
                                  properties:
                                    gmsaCredentialSpec: {type: string}
                                    gmsaCredentialSpecName: {type: string}
                                    hostProcess: {type: boolean}
                                    runAsUserName: {type: string}
                            startupProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer}
                                grpc:
                                  type: object
                                  properties:
                                    mode: {type: string}
                                    port: {type: integer}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    protocol: {type: string}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer}
                                periodSeconds: {type: integer}
                                successThreshold: {type: integer}
                                tcpSocket:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer}
                                timeoutSeconds: {type: integer}
                            stdin: {type: boolean}
                            stdinOnce: {type: boolean}
                            terminationMessagePath: {type: string}
                            terminationMessagePolicy: {type: string}
                            tty: {type: boolean}
                            volumeDevices:
                              type: array
                              items:
                                type: object
                                properties:
                                  devicePath: {type: string}
                                  name: {type: string}
                            volumeMounts:
                              type: array
                              items:
                                type: object
                                properties:
                                  bindMountOptions:
                                    type: array
                                    items: {type: string}
                                  mountPath: {type: string}
                                  mountPropagation: {type: string}
                                  name: {type: string}
                                  readOnly: {type: boolean}
                                  recursiveReadOnly: {type: string}
                                  subPath: {type: string}
                                  subPathExpr: {type: string}
                            workingDir: {type: string}
                          required: [name]
                          x-kubernetes-validations:
                          - {rule: self.name == 'runtime' || has(self.image), message: Specfleet's container is named runtime;
                              any other needs an image}
                        maxItems: 32
                      dnsConfig:
                        type: object
                        properties:
                          nameservers:
                            type: array
                            items: {type: string}
                          options:
                            type: array
                            items:
                              type: object
                              properties:
                                name: {type: string}
                                value: {type: string}
                          searches:
                            type: array
                            items: {type: string}
                      dnsPolicy: {type: string}
                      enableServiceLinks: {type: boolean}
                      evictionResponders:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                            priority: {type: integer}
                      hostAliases:
                        type: array
                        items:
                          type: object
                          properties:
                            hostnames:
                              type: array
                              items: {type: string}
                            ip: {type: string}
                      hostIPC: {type: boolean}
                      hostNetwork: {type: boolean}
                      hostPID: {type: boolean}
                      hostUsers: {type: boolean}
                      hostname: {type: string}
                      hostnameOverride: {type: string}
                      imagePullSecrets:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                      initContainers:
                        type: array
                        items:
                          type: object
                          properties:
                            args:
                              type: array
                              items: {type: string}
                            command:
                              type: array
                              items: {type: string}
                            env:
                              type: array
                              items:
                                type: object
                                properties:
                                  name: {type: string}
                                  value: {type: string}
                                  valueFrom:
                                    type: object
                                    properties:
                                      configMapKeyRef:
                                        type: object
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                      fieldRef:
                                        type: object
                                        properties:
                                          apiVersion: {type: string}
                                          fieldPath: {type: string}
                                      fileKeyRef:
                                        type: object
                                        properties:
                                          key: {type: string}
                                          optional: {type: boolean}
                                          path: {type: string}
                                          volumeName: {type: string}
                                      resourceFieldRef:
                                        type: object
                                        properties:
                                          containerName: {type: string}
                                          divisor: {x-kubernetes-preserve-unknown-fields: true}
                                          resource: {type: string}
                                      secretKeyRef:
                                        type: object
                                        properties:
                                          key: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                required: [name]
                            envFrom:
                              type: array
                              items:
                                type: object
                                properties:
                                  configMapRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                                  prefix: {type: string}
                                  secretRef:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      optional: {type: boolean}
                            image: {type: string}
                            imagePullPolicy: {type: string}
                            lifecycle:
                              type: object
                              properties:
                                postStart:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                        protocol: {type: string}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      properties:
                                        seconds: {type: integer}
                                    tcpSocket:
                                      type: object
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                preStop:
                                  type: object
                                  properties:
                                    exec:
                                      type: object
                                      properties:
                                        command:
                                          type: array
                                          items: {type: string}
                                    httpGet:
                                      type: object
                                      properties:
                                        host: {type: string}
                                        httpHeaders:
                                          type: array
                                          items:
                                            type: object
                                            properties:
                                              name: {type: string}
                                              value: {type: string}
                                        path: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                        protocol: {type: string}
                                        scheme: {type: string}
                                    sleep:
                                      type: object
                                      properties:
                                        seconds: {type: integer}
                                    tcpSocket:
                                      type: object
                                      properties:
                                        host: {type: string}
                                        port: {x-kubernetes-int-or-string: true}
                                stopSignal: {type: string}
                            livenessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer}
                                grpc:
                                  type: object
                                  properties:
                                    mode: {type: string}
                                    port: {type: integer}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    protocol: {type: string}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer}
                                periodSeconds: {type: integer}
                                successThreshold: {type: integer}
                                tcpSocket:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer}
                                timeoutSeconds: {type: integer}
                            name: {type: string}
                            ports:
                              type: array
                              items:
                                type: object
                                properties:
                                  containerPort: {type: integer}
                                  hostIP: {type: string}
                                  hostPort: {type: integer}
                                  name: {type: string}
                                  protocol: {type: string}
                                required: [containerPort]
                            readinessProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer}
                                grpc:
                                  type: object
                                  properties:
                                    mode: {type: string}
                                    port: {type: integer}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    protocol: {type: string}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer}
                                periodSeconds: {type: integer}
                                successThreshold: {type: integer}
                                tcpSocket:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer}
                                timeoutSeconds: {type: integer}
                            resizePolicy:
                              type: array
                              items:
                                type: object
                                properties:
                                  resourceName: {type: string}
                                  restartPolicy: {type: string}
                            resources:
                              type: object
                              properties:
                                claims:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      name: {type: string}
                                      request: {type: string}
                                limits:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                                requests:
                                  type: object
                                  additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                            restartPolicy: {type: string}
                            restartPolicyRules:
                              type: array
                              items:
                                type: object
                                properties:
                                  action: {type: string}
                                  exitCodes:
                                    type: object
                                    properties:
                                      operator: {type: string}
                                      values:
                                        type: array
                                        items: {type: integer}
                            securityContext:
                              type: object
                              properties:
                                allowPrivilegeEscalation: {type: boolean}
                                appArmorProfile:
                                  type: object
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                capabilities:
                                  type: object
                                  properties:
                                    add:
                                      type: array
                                      items: {type: string}
                                    drop:
                                      type: array
                                      items: {type: string}
                                privileged: {type: boolean}
                                procMount: {type: string}
                                readOnlyRootFilesystem: {type: boolean}
                                runAsGroup: {type: integer}
                                runAsNonRoot: {type: boolean}
                                runAsUser: {type: integer}
                                seLinuxOptions:
                                  type: object
                                  properties:
                                    level: {type: string}
                                    role: {type: string}
                                    type: {type: string}
                                    user: {type: string}
                                seccompProfile:
                                  type: object
                                  properties:
                                    localhostProfile: {type: string}
                                    type: {type: string}
                                windowsOptions:
                                  type: object
                                  properties:
                                    gmsaCredentialSpec: {type: string}
                                    gmsaCredentialSpecName: {type: string}
                                    hostProcess: {type: boolean}
                                    runAsUserName: {type: string}
                            startupProbe:
                              type: object
                              properties:
                                exec:
                                  type: object
                                  properties:
                                    command:
                                      type: array
                                      items: {type: string}
                                failureThreshold: {type: integer}
                                grpc:
                                  type: object
                                  properties:
                                    mode: {type: string}
                                    port: {type: integer}
                                    service: {type: string}
                                httpGet:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    httpHeaders:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                    path: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                    protocol: {type: string}
                                    scheme: {type: string}
                                initialDelaySeconds: {type: integer}
                                periodSeconds: {type: integer}
                                successThreshold: {type: integer}
                                tcpSocket:
                                  type: object
                                  properties:
                                    host: {type: string}
                                    port: {x-kubernetes-int-or-string: true}
                                terminationGracePeriodSeconds: {type: integer}
                                timeoutSeconds: {type: integer}
                            stdin: {type: boolean}
                            stdinOnce: {type: boolean}
                            terminationMessagePath: {type: string}
                            terminationMessagePolicy: {type: string}
                            tty: {type: boolean}
                            volumeDevices:
                              type: array
                              items:
                                type: object
                                properties:
                                  devicePath: {type: string}
                                  name: {type: string}
                            volumeMounts:
                              type: array
                              items:
                                type: object
                                properties:
                                  bindMountOptions:
                                    type: array
                                    items: {type: string}
                                  mountPath: {type: string}
                                  mountPropagation: {type: string}
                                  name: {type: string}
                                  readOnly: {type: boolean}
                                  recursiveReadOnly: {type: string}
                                  subPath: {type: string}
                                  subPathExpr: {type: string}
                            workingDir: {type: string}
                          required: [name]
                      nodeName: {type: string}
                      nodeSelector:
                        type: object
                        additionalProperties: {type: string}
                      os:
                        type: object
                        properties:
                          name: {type: string}
                      overhead:
                        type: object
                        additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                      preemptionPolicy: {type: string}
                      priority: {type: integer}
                      priorityClassName: {type: string}
                      readinessGates:
                        type: array
                        items:
                          type: object
                          properties:
                            conditionType: {type: string}
                      resourceClaims:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                            resourceClaimName: {type: string}
                            resourceClaimTemplateName: {type: string}
                      resources:
                        type: object
                        properties:
                          claims:
                            type: array
                            items:
                              type: object
                              properties:
                                name: {type: string}
                                request: {type: string}
                          limits:
                            type: object
                            additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                          requests:
                            type: object
                            additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                      restartPolicy: {type: string}
                      runtimeClassName: {type: string}
                      schedulerName: {type: string}
                      schedulingGates:
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                      schedulingGroup:
                        type: object
                        properties:
                          podGroupName: {type: string}
                      securityContext:
                        type: object
                        properties:
                          appArmorProfile:
                            type: object
                            properties:
                              localhostProfile: {type: string}
                              type: {type: string}
                          fsGroup: {type: integer}
                          fsGroupChangePolicy: {type: string}
                          runAsGroup: {type: integer}
                          runAsNonRoot: {type: boolean}
                          runAsUser: {type: integer}
                          seLinuxChangePolicy: {type: string}
                          seLinuxOptions:
                            type: object
                            properties:
                              level: {type: string}
                              role: {type: string}
                              type: {type: string}
                              user: {type: string}
                          seccompProfile:
                            type: object
                            properties:
                              localhostProfile: {type: string}
                              type: {type: string}
                          supplementalGroups:
                            type: array
                            items: {type: integer}
                          supplementalGroupsPolicy: {type: string}
                          sysctls:
                            type: array
                            items:
                              type: object
                              properties:
                                name: {type: string}
                                value: {type: string}
                          windowsOptions:
                            type: object
                            properties:
                              gmsaCredentialSpec: {type: string}
                              gmsaCredentialSpecName: {type: string}
                              hostProcess: {type: boolean}
                              runAsUserName: {type: string}
                      serviceAccount: {type: string}
                      serviceAccountName: {type: string}
                      setHostnameAsFQDN: {type: boolean}
                      shareProcessNamespace: {type: boolean}
                      subdomain: {type: string}
                      terminationGracePeriodSeconds: {type: integer}
                      tolerations:
                        type: array
                        items:
                          type: object
                          properties:
                            effect: {type: string}
                            key: {type: string}
                            operator: {type: string}
                            tolerationSeconds: {type: integer}
                            value: {type: string}
                      topologySpreadConstraints:
                        type: array
                        items:
                          type: object
                          properties:
                            labelSelector:
                              type: object
                              properties:
                                matchExpressions:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      key: {type: string}
                                      operator: {type: string}
                                      values:
                                        type: array
                                        items: {type: string}
                                matchLabels:
                                  type: object
                                  additionalProperties: {type: string}
                            matchLabelKeys:
                              type: array
                              items: {type: string}
                            maxSkew: {type: integer}
                            minDomains: {type: integer}
                            nodeAffinityPolicy: {type: string}
                            nodeTaintsPolicy: {type: string}
                            topologyKey: {type: string}
                            whenUnsatisfiable: {type: string}
                      volumes:
                        type: array
                        items:
                          type: object
                          properties:
                            awsElasticBlockStore:
                              type: object
                              properties:
                                fsType: {type: string}
                                partition: {type: integer}
                                readOnly: {type: boolean}
                                volumeID: {type: string}
                            azureDisk:
                              type: object
                              properties:
                                cachingMode: {type: string}
                                diskName: {type: string}
                                diskURI: {type: string}
                                fsType: {type: string}
                                kind: {type: string}
                                readOnly: {type: boolean}
                            azureFile:
                              type: object
                              properties:
                                readOnly: {type: boolean}
                                secretName: {type: string}
                                shareName: {type: string}
                            cephfs:
                              type: object
                              properties:
                                monitors:
                                  type: array
                                  items: {type: string}
                                path: {type: string}
                                readOnly: {type: boolean}
                                secretFile: {type: string}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                user: {type: string}
                            cinder:
                              type: object
                              properties:
                                fsType: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                volumeID: {type: string}
                            configMap:
                              type: object
                              properties:
                                defaultMode: {type: integer}
                                defaultUser: {type: integer}
                                items:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      key: {type: string}
                                      mode: {type: integer}
                                      path: {type: string}
                                      user: {type: integer}
                                name: {type: string}
                                optional: {type: boolean}
                            csi:
                              type: object
                              properties:
                                driver: {type: string}
                                fsType: {type: string}
                                nodePublishSecretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                readOnly: {type: boolean}
                                volumeAttributes:
                                  type: object
                                  additionalProperties: {type: string}
                            downwardAPI:
                              type: object
                              properties:
                                defaultMode: {type: integer}
                                defaultUser: {type: integer}
                                items:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      fieldRef:
                                        type: object
                                        properties:
                                          apiVersion: {type: string}
                                          fieldPath: {type: string}
                                      mode: {type: integer}
                                      path: {type: string}
                                      resourceFieldRef:
                                        type: object
                                        properties:
                                          containerName: {type: string}
                                          divisor: {x-kubernetes-preserve-unknown-fields: true}
                                          resource: {type: string}
                                      user: {type: integer}
                            emptyDir:
                              type: object
                              properties:
                                medium: {type: string}
                                mode: {type: integer}
                                sizeLimit: {x-kubernetes-preserve-unknown-fields: true}
                            ephemeral:
                              type: object
                              properties:
                                volumeClaimTemplate:
                                  type: object
                                  properties:
                                    metadata:
                                      type: object
                                      properties:
                                        labels:
                                          type: object
                                          additionalProperties: {type: string}
                                        annotations:
                                          type: object
                                          additionalProperties: {type: string}
                                    spec:
                                      type: object
                                      properties:
                                        accessModes:
                                          type: array
                                          items: {type: string}
                                        dataSource:
                                          type: object
                                          properties:
                                            apiGroup: {type: string}
                                            kind: {type: string}
                                            name: {type: string}
                                        dataSourceRef:
                                          type: object
                                          properties:
                                            apiGroup: {type: string}
                                            kind: {type: string}
                                            name: {type: string}
                                            namespace: {type: string}
                                        resources:
                                          type: object
                                          properties:
                                            limits:
                                              type: object
                                              additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                                            requests:
                                              type: object
                                              additionalProperties: {x-kubernetes-preserve-unknown-fields: true}
                                        selector:
                                          type: object
                                          properties:
                                            matchExpressions:
                                              type: array
                                              items:
                                                type: object
                                                properties:
                                                  key: {type: string}
                                                  operator: {type: string}
                                                  values:
                                                    type: array
                                                    items: {type: string}
                                            matchLabels:
                                              type: object
                                              additionalProperties: {type: string}
                                        storageClassName: {type: string}
                                        volumeAttributesClassName: {type: string}
                                        volumeMode: {type: string}
                                        volumeName: {type: string}
                            fc:
                              type: object
                              properties:
                                fsType: {type: string}
                                lun: {type: integer}
                                readOnly: {type: boolean}
                                targetWWNs:
                                  type: array
                                  items: {type: string}
                                wwids:
                                  type: array
                                  items: {type: string}
                            flexVolume:
                              type: object
                              properties:
                                driver: {type: string}
                                fsType: {type: string}
                                options:
                                  type: object
                                  additionalProperties: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                            flocker:
                              type: object
                              properties:
                                datasetName: {type: string}
                                datasetUUID: {type: string}
                            gcePersistentDisk:
                              type: object
                              properties:
                                fsType: {type: string}
                                partition: {type: integer}
                                pdName: {type: string}
                                readOnly: {type: boolean}
                            gitRepo:
                              type: object
                              properties:
                                directory: {type: string}
                                repository: {type: string}
                                revision: {type: string}
                            glusterfs:
                              type: object
                              properties:
                                endpoints: {type: string}
                                path: {type: string}
                                readOnly: {type: boolean}
                            hostPath:
                              type: object
                              properties:
                                path: {type: string}
                                type: {type: string}
                            image:
                              type: object
                              properties:
                                pullPolicy: {type: string}
                                reference: {type: string}
                            iscsi:
                              type: object
                              properties:
                                chapAuthDiscovery: {type: boolean}
                                chapAuthSession: {type: boolean}
                                fsType: {type: string}
                                initiatorName: {type: string}
                                iqn: {type: string}
                                iscsiInterface: {type: string}
                                lun: {type: integer}
                                portals:
                                  type: array
                                  items: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                targetPortal: {type: string}
                            name: {type: string}
                            nfs:
                              type: object
                              properties:
                                path: {type: string}
                                readOnly: {type: boolean}
                                server: {type: string}
                            persistentVolumeClaim:
                              type: object
                              properties:
                                claimName: {type: string}
                                readOnly: {type: boolean}
                            photonPersistentDisk:
                              type: object
                              properties:
                                fsType: {type: string}
                                pdID: {type: string}
                            portworxVolume:
                              type: object
                              properties:
                                fsType: {type: string}
                                readOnly: {type: boolean}
                                volumeID: {type: string}
                            projected:
                              type: object
                              properties:
                                defaultMode: {type: integer}
                                defaultUser: {type: integer}
                                sources:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      clusterTrustBundle:
                                        type: object
                                        properties:
                                          labelSelector:
                                            type: object
                                            properties:
                                              matchExpressions:
                                                type: array
                                                items:
                                                  type: object
                                                  properties:
                                                    key: {type: string}
                                                    operator: {type: string}
                                                    values:
                                                      type: array
                                                      items: {type: string}
                                              matchLabels:
                                                type: object
                                                additionalProperties: {type: string}
                                          name: {type: string}
                                          optional: {type: boolean}
                                          path: {type: string}
                                          signerName: {type: string}
                                          user: {type: integer}
                                      configMap:
                                        type: object
                                        properties:
                                          items:
                                            type: array
                                            items:
                                              type: object
                                              properties:
                                                key: {type: string}
                                                mode: {type: integer}
                                                path: {type: string}
                                                user: {type: integer}
                                          name: {type: string}
                                          optional: {type: boolean}
                                      downwardAPI:
                                        type: object
                                        properties:
                                          items:
                                            type: array
                                            items:
                                              type: object
                                              properties:
                                                fieldRef:
                                                  type: object
                                                  properties:
                                                    apiVersion: {type: string}
                                                    fieldPath: {type: string}
                                                mode: {type: integer}
                                                path: {type: string}
                                                resourceFieldRef:
                                                  type: object
                                                  properties:
                                                    containerName: {type: string}
                                                    divisor: {x-kubernetes-preserve-unknown-fields: true}
                                                    resource: {type: string}
                                                user: {type: integer}
                                      podCertificate:
                                        type: object
                                        properties:
                                          certificateChainPath: {type: string}
                                          credentialBundlePath: {type: string}
                                          keyPath: {type: string}
                                          keyType: {type: string}
                                          maxExpirationSeconds: {type: integer}
                                          signerName: {type: string}
                                          user: {type: integer}
                                          userAnnotations:
                                            type: object
                                            additionalProperties: {type: string}
                                      secret:
                                        type: object
                                        properties:
                                          items:
                                            type: array
                                            items:
                                              type: object
                                              properties:
                                                key: {type: string}
                                                mode: {type: integer}
                                                path: {type: string}
                                                user: {type: integer}
                                          name: {type: string}
                                          optional: {type: boolean}
                                      serviceAccountToken:
                                        type: object
                                        properties:
                                          audience: {type: string}
                                          expirationSeconds: {type: integer}
                                          path: {type: string}
                                          user: {type: integer}
                            quobyte:
                              type: object
                              properties:
                                group: {type: string}
                                readOnly: {type: boolean}
                                registry: {type: string}
                                tenant: {type: string}
                                user: {type: string}
                                volume: {type: string}
                            rbd:
                              type: object
                              properties:
                                fsType: {type: string}
                                image: {type: string}
                                keyring: {type: string}
                                monitors:
                                  type: array
                                  items: {type: string}
                                pool: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                user: {type: string}
                            scaleIO:
                              type: object
                              properties:
                                fsType: {type: string}
                                gateway: {type: string}
                                protectionDomain: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                sslEnabled: {type: boolean}
                                storageMode: {type: string}
                                storagePool: {type: string}
                                system: {type: string}
                                volumeName: {type: string}
                            secret:
                              type: object
                              properties:
                                defaultMode: {type: integer}
                                defaultUser: {type: integer}
                                items:
                                  type: array
                                  items:
                                    type: object
                                    properties:
                                      key: {type: string}
                                      mode: {type: integer}
                                      path: {type: string}
                                      user: {type: integer}
                                optional: {type: boolean}
                                secretName: {type: string}
                            storageos:
                              type: object
                              properties:
                                fsType: {type: string}
                                readOnly: {type: boolean}
                                secretRef:
                                  type: object
                                  properties:
                                    name: {type: string}
                                volumeName: {type: string}
                                volumeNamespace: {type: string}
                            vsphereVolume:
                              type: object
                              properties:
                                fsType: {type: string}
                                storagePolicyID: {type: string}
                                storagePolicyName: {type: string}
                                volumePath: {type: string}
            required: [model]
            type: object
            x-kubernetes-validations:
            - {message: 'each GPU is a rank: set gpus instead of tensorParallel, or set gpus to 0', rule: '!has(self.tensorParallel)
                || self.?gpus.orValue(1) in [0, self.tensorParallel]'}
            - {message: 'recurrent, mtp, dflash, medusa and eagle3 drafters do not work with pipelineParallel above 1', rule: 'self.?pipelineParallel.orValue(1)
                == 1 || !has(self.speculation) || !has(self.speculation.drafters) || self.speculation.drafters.all(d, !(d.type
                in [''medusa'', ''eagle3'', ''mtp'', ''dflash'', ''recurrent'']))'}
            - {message: 'a step of 0 in rollout.steps needs a gateway, which mirrors the requests', rule: has(self.gateway)
                || !has(self.rollout) || !has(self.rollout.steps) || !(0 in self.rollout.steps)}
            - {message: 'int8 weights run only on CPU: set model.weights to fp8, or gpus to 0', rule: 'self.?model.?weights.orValue('''')
                != ''int8'' || self.?gpus.orValue(1) == 0'}
            - {message: 'an int8 KV cache runs only on CPU: set model.kvCache.dtype to fp8, or gpus to 0', rule: 'self.?model.?kvCache.?dtype.orValue('''')
                != ''int8'' || self.?gpus.orValue(1) == 0'}
            - {message: 'int8 weights run only on CPU: set the pool''s model.weights to fp8, or its gpus to 0', rule: 'self.?speculation.?pool.?model.?weights.orValue('''')
                != ''int8'' || self.speculation.pool.?gpus.orValue(self.?gpus.orValue(1)) == 0'}
            - {message: 'maxNumBatchedTokens must be at least maxNumSeqs, since each sequence takes a token in every step',
              rule: '!has(self.maxNumSeqs) || !has(self.maxNumBatchedTokens) || self.maxNumBatchedTokens >= self.maxNumSeqs'}
          status:
            properties:
              format: {description: The version of this layout. An operator leaves alone a deployment whose format is newer
                  than its own., type: integer}
              observedGeneration: {description: The generation that this status describes., type: integer}
              conditions:
                description: The state, as kstatus and `kubectl wait` read it.
                items:
                  properties:
                    type: {description: '`Ready`, `Reconciling`, `Stalled`, `Available`, `SLOMet`, `Outdated`, `PoolReady`,
                        `GatewayReady`, `GoldenPassed`, `GpuDegraded` or `Unprotected`.', type: string}
                    status:
                      description: Whether the condition is true.
                      enum: ['True', 'False', Unknown]
                      type: string
                    reason: {description: 'The reason, as one word that the runbook explains.', type: string}
                    message: {description: 'The details, with figures.', type: string}
                    observedGeneration: {type: integer, description: The generation that it describes.}
                    lastTransitionTime: {format: date-time, type: string, description: When `status` last changed.}
                  required: [type, status]
                  type: object
                type: array
                x-kubernetes-list-map-keys: [type]
                x-kubernetes-list-type: map
              k: {type: integer, description: 'The stable revision''s K: the most tokens that a draft may look ahead.'}
              kChangedAt: {format: date-time, type: string, description: When that K last changed.}
              acceptanceRate: {type: number, description: 'How often a draft''s first token was right, when there was last
                  enough traffic to tell.'}
              acceptanceProbes: {type: integer, description: How many sampled drafts that figure rests on.}
              speedup: {type: number, description: 'How many times as fast as at K = 0 the stable revision decoded, over the
                  last five minutes that had traffic.'}
              deviceHoursSaved: {type: number, description: 'The time that speculation has saved this deployment''s GPUs,
                  or its pods if they have none.'}
              speedupMeasuredAt: {format: date-time, type: string, description: When those two figures were last brought up
                  to date.}
              learning:
                properties:
                  phase:
                    description: Whether a replica is learning, or none is able to.
                    enum: [Idle, Learning, Unsupported]
                    type: string
                  message: {description: Why., type: string}
                  since: {description: 'When the phase began or, while learning, when it last made progress.', format: date-time,
                    type: string}
                  lineage: {description: A digest of the model and the excluded keys. Only pods that agree in it share a drafter.,
                    type: string}
                  drafter: {type: string, description: The SHA-256 of the learned drafter that every replica is given. It
                      is empty if the last one was withdrawn.}
                  replicas: {description: How many of the serving replicas use that drafter., type: integer}
                  learner: {type: string, description: The pod that is learning.}
                  acceptanceRate: {type: number, description: The acceptance that learning had reached when it stopped. It
                      starts again when acceptance falls below this.}
                  bestAcceptance: {type: number, description: 'While learning, the acceptance of the drafter that won at `since`.
                      A point more counts as progress.'}
                  candidates: {description: How many drafters the learner had scored at `since`., type: integer}
                  improvements: {description: How many of the learner's drafters have taken over., type: integer}
                  reverts: {description: How many drafters the learner has withdrawn., type: integer}
                required: [since, lineage]
                type: object
                description: The learned drafter, for as long as `speculation.learning` is set.
              precision:
                properties:
                  device: {description: '`cpu`, or the GPU''s name.', type: string}
                  weights: {description: The data type of the weights., type: string}
                  activations: {type: string, description: The data type of the inputs of matrix products.}
                  kvCache: {description: The data type of the KV cache., type: string}
                required: [device, weights, kvCache]
                type: object
                description: The device and data types that the stable revision's pods run with.
              stableRevision: {type: string, description: The revision that was last promoted.}
              canaryRevision: {type: string, description: The revision that is being rolled out.}
              previousRevision: {type: string, description: The revision that a breach in the watch window rolls back to.}
              latestRevision: {type: string, description: The revision that the spec describes.}
              rollout:
                properties:
                  revision: {description: 'The canary, or the promoted revision that is still watched.', type: string}
                  changedFields:
                    items: {type: string}
                    type: array
                    description: The fields of the spec in which it differs from the revision that it replaces.
                  phase:
                    description: '`Waiting` for pods, `Analysing` a step, `Paused` by a breach, or `Watching` after promotion.'
                    enum: [Waiting, Analysing, Paused, Watching]
                    type: string
                  since: {description: When the phase's clock started., format: date-time, type: string}
                  step: {description: 'An index into `spec.rollout.steps`, or into their default.', type: integer}
                  beganMirrored: {description: 'Whether its first step was 0. The default steps follow this, so that they
                      stay the same throughout.', type: boolean}
                  mirroredAnswers:
                    properties:
                      compared: {description: The mirrored requests that both revisions answered., minimum: 1, type: integer}
                      different: {description: Those whose answers differed., type: integer}
                    required: [compared, different]
                    type: object
                    description: How its answers compared with the stable revision's at a step of 0. It is set when that step
                      ends.
                  silentSince: {format: date-time, type: string, description: 'When its pods first stopped responding in this
                      step, having responded before. Their node may have died.'}
                  readyReplicas: {description: The most replicas that have been ready at once., type: integer}
                  trafficPercent: {description: 'The revision''s real share of the Service''s pods or, behind a gateway, of
                      the requests.', type: integer}
                  unchecked: {description: 'Whether it has yet to pass the golden check, and so gets no traffic.', type: boolean}
                  hold:
                    properties:
                      reason: {description: 'The reason, as one word that the runbook explains.', type: string}
                      message: {description: 'The details, with figures.', type: string}
                    required: [reason, message]
                    type: object
                    description: Why the rollout cannot advance.
                  paused: {description: Whether a user has paused it., type: boolean}
                  stoppedAt: {format: date-time, type: string, description: When a hold or a pause stopped the phase's clock.}
                  forced: {description: 'Whether a user has asked for its promotion, which waits only for a ready pod.', type: boolean}
                  breachAccepted: {description: 'Whether that promotion overrides a breach, so that no watch window follows.',
                    type: boolean}
                  lockoutAccepted: {description: 'Whether a user asked for its promotion, and so accepted that it drops a
                      key or a model name.', type: boolean}
                  doubt:
                    properties:
                      reason: {description: 'The reason, as one word that the runbook explains.', type: string}
                      message: {description: 'The details, with figures.', type: string}
                      node: {description: The node on which the breach was seen., type: string}
                      onset: {description: When the evidence of that breach began., format: date-time, type: string}
                    required: [reason, message, node, onset]
                    type: object
                    description: A breach that was seen on one node only. The revision is being tried on another.
                  refusalBaseline:
                    properties:
                      maxContext: {description: 'Its longest context, in tokens.', type: integer}
                      tokenizer: {description: A digest of its vocabulary., type: string}
                      servedNames:
                        description: The model names that it serves.
                        items: {type: string}
                        type: array
                      answersPerSecond: {description: The requests that it completed each second when the rollout began.,
                        type: number}
                      shares:
                        additionalProperties: {type: number}
                        type: object
                        description: The highest share of requests that it was seen to refuse, by cause. Absent if its runtime
                          does not report it.
                      peakRates:
                        additionalProperties: {type: number}
                        description: The most requests a second that it was seen to refuse, by cause.
                        type: object
                      maxQueue: {type: integer, description: How many requests may wait in each of its pods.}
                      needsKey: {type: boolean, description: Whether it asks for an API key.}
                      keys:
                        description: The fingerprints of its API keys.
                        items: {type: string}
                        type: array
                    required: [maxContext]
                    type: object
                    description: Which requests the revision that it replaces accepts and refuses.
                  droppedKeys:
                    description: The fingerprints of that revision's API keys that this one lacks.
                    items: {type: string}
                    type: array
                  probing: {description: Whether it is sent synthetic probes., type: boolean}
                  evidenceSince: {description: Samples from before this time are not analysed., format: date-time, type: string}
                  hadTraffic: {description: Whether the revision has served any request that can be analysed., type: boolean}
                  capacity: {description: How many replicas served before the rollout., type: integer}
                  k: {description: 'The canary''s K: the most tokens that a draft may look ahead.', type: integer}
                  kChangedAt: {format: date-time, type: string, description: When its K last changed.}
                  kLimit: {type: integer, description: 'An upper bound on its K, set when the cost of drafts explained a breach.'}
                  watchedSeconds: {description: How much of the watch window has passed., type: integer}
                required: [revision, since, evidenceSince, k]
                type: object
                description: The rollout under way.
              warmUntil: {format: date-time, type: string, description: When the previous revision's pods are deleted.}
              replicas: {description: Replicas that serve or are meant to., type: integer}
              readyReplicas: {description: Replicas in the Service whose pods are all ready., type: integer}
              scrapedReplicas: {description: How many of those have readable statistics., type: integer}
              observedReplicas: {type: integer, description: '`spec.replicas` as last seen.'}
              heldReplicas: {type: integer, description: 'The stable revision''s size, while a scale-down that came with a
                  new revision waits for its promotion.'}
              selector: {type: string, description: 'The labels of one pod in each serving replica, for the scale subresource.'}
              serviceName: {type: string, description: 'The Service''s name. It is the resource''s, unless that is not valid
                  for a Service.'}
              pools:
                description: The draft pools. There are two during a rollout that changes the pool.
                items:
                  properties:
                    name: {description: The value of the `specfleet.dev/pool` label on the pool's pods., type: string}
                    revisions:
                      description: The revisions that get draft tokens from this pool.
                      items: {type: string}
                      type: array
                    replicas: {description: The number of replicas that the pool should have., type: integer}
                    readyReplicas: {description: The number of replicas that are ready., type: integer}
                  required: [name, revisions, replicas, readyReplicas]
                  type: object
                type: array
              faultyNodes:
                description: Nodes that new pods avoid, newest first.
                items:
                  properties:
                    node: {description: 'The node whose GPU, driver, disk or memory failed a pod.', type: string}
                    revision: {description: The revision or draft pool whose pods avoid it., type: string}
                    message: {description: The pod's error message., type: string}
                    time: {description: When it last failed. The entry is removed an hour later., format: date-time, type: string}
                    since: {format: date-time, type: string, description: When it first failed.}
                    failures: {description: How often it has failed., type: integer}
                    barred: {description: 'Whether new pods avoid it. False while it is tried again, because no other node
                        has room.', type: boolean}
                  required: [node, revision, message, time]
                  type: object
                type: array
              needs:
                description: What the models need that do not fit in the smallest pod.
                items:
                  properties:
                    revision: {description: The revision or draft pool whose pod reported this., type: string}
                    memoryGib: {description: 'The memory that its pods request, in GiB, unless `resources` says otherwise.',
                      type: integer}
                    diskGib: {description: 'The ephemeral storage that its pods request, in GiB, if the cache is an `emptyDir`.',
                      type: integer}
                  required: [revision, memoryGib, diskGib]
                  type: object
                type: array
              gateway:
                properties:
                  readyReplicas: {description: The number of gateway pods that are ready., type: integer}
                  inFrontSince: {format: date-time, type: string, description: When the Service began to select the gateway's
                      pods.}
                  sealed: {description: 'Whether clients have moved to the gateway, so that the NetworkPolicy, if enabled,
                      keeps them from the runtime.', type: boolean}
                  weights:
                    additionalProperties: {type: integer}
                    description: Each revision's percentage of the requests.
                    type: object
                  leavingSince: {format: date-time, type: string, description: When `spec.gateway` was removed.}
                type: object
                description: The gateway, for as long as any of it exists.
              golden:
                properties:
                  revision: {description: The revision that was checked., type: string}
                  edition: {description: 'A digest of the check''s settings. When they change, the check runs again at once.',
                    type: string}
                  verdict:
                    description: The result of the check.
                    enum: [Passed, Drifted, NotRun]
                    type: string
                  message: {description: 'The details, with the names of the cases that failed.', type: string}
                  time: {description: When the check ended., format: date-time, type: string}
                  knownFailures: {type: number, description: The share of the starter set that the revision failed in its
                      first check. Only more than that counts as drift.}
                required: [revision, edition, verdict, message, time]
                type: object
                description: The stable revision's latest golden check.
              lastDecision:
                properties:
                  reason: {description: 'The reason, as one word that the runbook explains.', type: string}
                  message: {description: 'The details, with figures.', type: string}
                  time: {description: When it was made., format: date-time, type: string}
                required: [reason, message, time]
                type: object
                description: The latest event that recorded a decision, kept after Kubernetes has expired it.
              pin:
                properties:
                  k: {description: The K that every revision gets., type: integer}
                  until: {description: When the operator starts to choose K again., format: date-time, type: string}
                  kBefore: {description: The K that the stable revision then goes back to., type: integer}
                required: [k, until, kBefore]
                type: object
                description: A K that a user has pinned.
              orders:
                description: The result of the last plugin command of each kind, newest first.
                items:
                  properties:
                    order:
                      description: The command that was given.
                      enum: [pause, resume, promote, abort, retry, rollback, pin-k]
                      type: string
                    token: {description: 'A digest of the annotation''s value, so that each value is acted on once.', type: string}
                    revision: {type: string, description: The revision that the command named.}
                    outcome:
                      description: Whether it was carried out.
                      enum: [Done, Refused]
                      type: string
                    message: {description: 'What happened, or why it was refused.', type: string}
                    time: {description: When it was handled., format: date-time, type: string}
                  required: [order, token, outcome, message, time]
                  type: object
                type: array
              history:
                description: How recent rollouts ended, newest first.
                items:
                  properties:
                    reason: {description: 'The reason, as one word that the runbook explains.', type: string}
                    message: {description: 'The details, with figures.', type: string}
                    revision: {description: The revision that was rolled out., type: string}
                    outcome:
                      description: How its rollout ended. A revision that was rolled back stays rejected.
                      enum: [Promoted, RolledBack, Superseded]
                      type: string
                    time: {description: When it ended., format: date-time, type: string}
                    changedFields:
                      items: {type: string}
                      type: array
                      description: The fields of the spec in which it differed from the stable revision.
                    secondsToDecide: {type: number, description: 'For a breach, the time from its first evidence to the rollback.'}
                    secondsToRecover: {type: number, description: 'The time from the rollback until the stable revision alone
                        served, at full size.'}
                  required: [reason, message, revision, outcome, time]
                  type: object
                type: array
            type: object
            default: {observedGeneration: -1}
