# The sidecar on a cluster with NVIDIA's device plugin, which cannot give two containers the same
# GPUs. The engine asks for its own, and the sidecar is shown all of the node's.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../sidecar
components:
  - ../parts/device-plugin
patches:
  - path: deployment.yaml
