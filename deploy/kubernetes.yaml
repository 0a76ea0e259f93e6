# Two nodes for a database that you already have. Set the image, and create the Secret: see docs/deploying.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pgchime
  labels:
    app.kubernetes.io/name: pgchime
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: pgchime
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pgchime
    spec:
      # --shutdown-grace, and time to record the runs that it had to end.
      terminationGracePeriodSeconds: 50
      automountServiceAccountToken: false
      # A Service named pgchime would otherwise add PGCHIME_* variables.
      enableServiceLinks: false
      # Makes the pod's first process reap what shell jobs leave behind.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: pgchime
      containers:
        - name: pgchime
          image: registry.example.com/pgchime:0.1.0
          args: [run, "--listen=0.0.0.0:8080", --shutdown-grace=30s, --log-format=json]
          envFrom:
            - secretRef:
                name: pgchime
          env:
            - name: PGCHIME_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: PGCHIME_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: PGCHIME_ALLOWED_HOST
              value: pgchime,pgchime.$(PGCHIME_NAMESPACE).svc,pgchime.$(PGCHIME_NAMESPACE).svc.cluster.local
          ports:
            - name: http
              containerPort: 8080
          # Probes are answered once the schema is up to date.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          # No CPU limit: throttling delays slots and heartbeats.
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: pgchime
  labels:
    app.kubernetes.io/name: pgchime
spec:
  selector:
    app.kubernetes.io/name: pgchime
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pgchime
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: pgchime
