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
            # Where NCCL listens while a buffer spans nodes.
            - {name: NCCL_SOCKET_IFNAME, value: eth0}
          securityContext:
            # NCCL locks the memory that it registers. Kubernetes gives a capability only to root,
            # so for this uid the container runtime needs LimitMEMLOCK=infinity.
            capabilities:
              add: [IPC_LOCK]
          resources:
            # The name is the one that the cluster's RDMA device plugin was given.
            limits:
              rdma/rdma_shared_device_a: 1
