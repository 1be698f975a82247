apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: engine-gpus
spec:
  spec:
    devices:
      config:
        - requests: [gpus]
          opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: GpuConfig
              sharing:
                strategy: MPS
