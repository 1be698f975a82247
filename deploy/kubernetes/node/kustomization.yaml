# One daemon on each GPU node, for all of its pods. ../node-engine uses it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: commd
resources:
  - namespace.yaml
  - daemonset.yaml
configMapGenerator:
  - name: commd
    files:
      - commd.toml
