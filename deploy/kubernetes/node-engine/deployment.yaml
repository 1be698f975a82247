apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  template:
    metadata:
      annotations:
        prometheus.io/scrape: null
        prometheus.io/port: null
    spec:
      volumes:
        # The folder, not the socket, which each daemon makes anew.
        - name: commd-socket
          emptyDir: null
          hostPath: {path: /run/commd, type: DirectoryOrCreate}
        - name: commd-config
          $patch: delete
