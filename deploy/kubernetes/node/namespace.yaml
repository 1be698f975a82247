apiVersion: v1
kind: Namespace
metadata:
  name: commd
  labels:
    # No stricter level allows a hostPath.
    pod-security.kubernetes.io/enforce: privileged
