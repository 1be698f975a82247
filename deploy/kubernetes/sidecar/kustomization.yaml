# An engine with commd as a native sidecar, sharing its GPUs through a DRA claim. Kubernetes 1.34.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - claim.yaml
  - deployment.yaml
configMapGenerator:
  - name: commd
    files:
      - commd.toml
