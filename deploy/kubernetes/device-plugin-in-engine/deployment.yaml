apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  template:
    spec:
      runtimeClassName: null
      containers:
        - name: engine
          # Only the engine gets the kubelet's SIGTERM, so the daemon lasts as long as it does.
          command:
            - sh
            - -c
            - |
              while :; do /opt/commd/commd/bin/commd --config /etc/commd/commd.toml; sleep 1; done &
              exec python3 -m commd.compat vllm serve "$@"
            - engine
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe:
            exec:
              command: [/opt/commd/commd/bin/commctl, health]
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 120
          livenessProbe:
            exec:
              command: [/opt/commd/commd/bin/commctl, health]
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: commd-socket, mountPath: /run/commd, readOnly: false}
            - {name: commd-config, mountPath: /etc/commd, readOnly: true}
