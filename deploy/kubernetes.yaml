# Replicas share one volume. On more than one node it must be ReadWriteMany, with working flock.
# Its root must be writable by user or group 10001. fsGroup below ensures that on ReadWriteOnce
# volumes, but most shared ones ignore it: set the owner in the storage class or on the export.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: isomap-models }
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 50Gi }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: isomap }
spec:
  replicas: 2
  selector:
    matchLabels: { app: isomap }
  template:
    metadata:
      labels: { app: isomap }
    spec:
      enableServiceLinks: false # otherwise the Service below would set ISOMAP_PORT to a URL
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: isomap
          image: isomap-service:0.4.0 # where you pushed it
          ports: [{ name: http, containerPort: 8000 }]
          env: [{ name: XDG_CACHE_HOME, value: /models/.cache }] # keeps the compiled kernels
          envFrom: [{ secretRef: { name: isomap-keys } }]
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits: { cpu: "2", memory: 8Gi }
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            initialDelaySeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] } # until the Service has stopped sending requests here
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: models, persistentVolumeClaim: { claimName: isomap-models } }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata: { name: isomap }
spec:
  selector: { app: isomap }
  ports: [{ name: http, port: 80, targetPort: http }]
