# The daemon runs elsewhere, and nothing starts it before the engine. So the client waits longer.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: engine
      spec:
        template:
          spec:
            initContainers:
              - name: commd
                $patch: delete
            containers:
              - name: engine
                env:
                  - {name: COMMD_JOIN_TIMEOUT, value: "600"}
