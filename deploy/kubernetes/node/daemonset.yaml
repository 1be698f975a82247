apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: commd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: commd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: commd
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      runtimeClassName: nvidia
      # A node that shuts down stops such pods after the others.
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 60
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      securityContext:
        seccompProfile:
          type: RuntimeDefault

      initContainers:
        # The kubelet makes the folder for root, and fsGroup does not apply to a hostPath.
        - name: own-folder
          image: commd:0.2.0
          command: [chown, "65532:65532", /run/commd]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [CHOWN]
          volumeMounts:
            - {name: commd-socket, mountPath: /run/commd}

      containers:
        - name: commd
          image: commd:0.2.0
          args: [--config, /etc/commd/commd.toml]
          env:
            # This takes no GPU from the scheduler. commd allocates only on those of its workers.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          ports:
            - {name: metrics, containerPort: 9464}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          resources:
            # For daemon launch, ask for a core for each GPU and one more. Set no CPU limit.
            requests: {cpu: "1", memory: 1Gi}
          startupProbe:
            exec:
              command: [commctl, health]
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 120
          livenessProbe:
            exec:
              command: [commctl, health]
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: commd-socket, mountPath: /run/commd}
            - {name: commd-config, mountPath: /etc/commd, readOnly: true}
            # For NCCL, if the GPUs lack peer access. A container's own has only 64 MiB.
            - {name: shm, mountPath: /dev/shm}

      volumes:
        - name: commd-socket
          hostPath: {path: /run/commd, type: DirectoryOrCreate}
        - name: commd-config
          configMap: {name: commd}
        - name: shm
          emptyDir: {medium: Memory}
