# Replicas that share no volume. Each converts the bucket's models into its own temporary store.
# Version numbers and uploads are then local to one pod: see docs/deployment.md.
apiVersion: v1
kind: ServiceAccount
metadata: { name: isomap } # grant it permission to list and read the bucket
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
      serviceAccountName: isomap
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: isomap
          image: isomap-service:0.4.0 # where you pushed it
          ports: [{ name: http, containerPort: 8000 }]
          env:
            - { name: ISOMAP_MODELS, value: "s3://my-bucket/models" } # or gs://
            - { name: ISOMAP_POLL_INTERVAL, value: "30" }
            - { name: ISOMAP_STORE, value: /models/.store }
          envFrom: [{ secretRef: { name: isomap-keys } }]
          resources:
            requests: { cpu: "2", memory: 2Gi, ephemeral-storage: 10Gi }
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
        - { name: models, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata: { name: isomap }
spec:
  selector: { app: isomap }
  ports: [{ name: http, port: 80, targetPort: http }]
