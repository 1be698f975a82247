# An engine that uses its node's daemon, from ../node. For the device plugin, add the component
# ../parts/device-plugin.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../sidecar
components:
  - ../parts/no-sidecar
patches:
  - path: deployment.yaml
  - patch: |-
      apiVersion: v1
      kind: ConfigMap
      metadata:
        name: commd
      $patch: delete
