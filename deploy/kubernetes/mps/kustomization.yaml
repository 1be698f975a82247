# The sidecar with MPS on its claim, and the kernels launched by the daemon.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../sidecar
patches:
  - path: claim.yaml
  - path: deployment.yaml
