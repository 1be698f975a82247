# The engine gets its GPUs from the device plugin, and there is no claim.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |-
      apiVersion: resource.k8s.io/v1
      kind: ResourceClaimTemplate
      metadata:
        name: engine-gpus
      $patch: delete
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: engine
      spec:
        template:
          spec:
            runtimeClassName: nvidia
            resourceClaims: null
            containers:
              - name: engine
                resources:
                  claims: null
                  limits:
                    nvidia.com/gpu: 2
