# The MPS overlay, with what the daemon needs for buffers that span nodes over RDMA.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../mps
patches:
  - path: deployment.yaml
