apiVersion: v2
name: specfleet
description: An operator for language models served with FP8 speculative decoding
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
