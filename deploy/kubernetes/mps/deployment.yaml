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
          # An MPS server takes one uid, so this is the engine's.
          securityContext:
            runAsUser: 1000
          # A thread spins for each GPU, and one more. A CPU limit would stall them in mid-step.
          resources:
            requests: {cpu: "3", memory: 2Gi}
      containers:
        - name: engine
          env:
            - {name: COMMD_LAUNCH, value: daemon}
