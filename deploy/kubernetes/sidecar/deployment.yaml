apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: engine
  template:
    metadata:
      labels:
        app.kubernetes.io/name: engine
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The kubelet stops a sidecar only after the engine has ended, within this same time.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        # The socket gets this group, which is how the engine's user may connect.
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      resourceClaims:
        - name: gpus
          resourceClaimTemplateName: engine-gpus

      initContainers:
        - name: commd-client
          image: commd:0.2.0
          command: [cp, -R, /opt/commd/., /client]
          securityContext: &least-privilege
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          volumeMounts:
            - {name: commd-client, mountPath: /client}

        - name: commd
          image: commd:0.2.0
          restartPolicy: Always
          args: [--config, /etc/commd/commd.toml]
          env:
            - &pod-namespace
              name: COMMD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.uid}
          ports:
            - {name: metrics, containerPort: 9464}
          securityContext: *least-privilege
          resources:
            claims:
              - name: gpus
            # Enough for inline launch, in which the daemon idles. A CPU limit would throttle it.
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

      containers:
        - name: engine
          image: vllm/vllm-openai:v0.35.0
          command: [python3, -m, commd.compat, vllm, serve]
          args: [HuggingFaceTB/SmolLM2-1.7B-Instruct, --tensor-parallel-size, "2"]
          env:
            - *pod-namespace
            - {name: PYTHONPATH, value: /opt/commd}
            # The stock image has no such user, and its caches need somewhere to go.
            - {name: USER, value: engine}
            - {name: HOME, value: /home/engine}
          ports:
            - {name: http, containerPort: 8000}
          securityContext:
            runAsUser: 1000
            runAsGroup: 1000
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          resources:
            claims:
              - name: gpus
          readinessProbe:
            httpGet: {path: /health, port: http}
          volumeMounts:
            - {name: commd-socket, mountPath: /run/commd, readOnly: true}
            - {name: commd-client, mountPath: /opt/commd, readOnly: true}
            - {name: home, mountPath: /home/engine}
            - {name: shm, mountPath: /dev/shm}

      volumes:
        - name: commd-socket
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
        - name: commd-client
          emptyDir: {}
        - name: commd-config
          configMap: {name: commd}
        - name: home
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory}
