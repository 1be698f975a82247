apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: engine-gpus
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpu.nvidia.com
            count: 2
