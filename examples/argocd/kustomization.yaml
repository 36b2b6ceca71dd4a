# List this folder under `components` in the kustomization that installs Argo CD, to add the health check.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: argocd-cm
    behavior: merge
    options: {disableNameSuffixHash: true}
    files:
      - resource.customizations.health.specfleet.dev_SpeculativeDeployment=health.lua
