# commd inside the engine's container, where it sees just the engine's GPUs. For device-plugin
# clusters that do not honour NVIDIA_VISIBLE_DEVICES.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../sidecar
components:
  - ../parts/device-plugin
  - ../parts/no-sidecar
patches:
  - path: deployment.yaml
