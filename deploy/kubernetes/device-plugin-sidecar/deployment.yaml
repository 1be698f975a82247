apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  template:
    spec:
      initContainers:
        - name: commd-client
        - name: commd
          env:
            # This goes round the scheduler. commd allocates only on the GPUs of its workers.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          resources:
            claims: null
