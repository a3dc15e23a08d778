apiVersion: apps/v1
kind: Deployment
metadata:
  name: llmbus-worker
  labels:
    app.kubernetes.io/name: llmbus
    app.kubernetes.io/component: worker
spec:
  # No `replicas`: the scaler sets it, and every apply would set it back.
  strategy:
    type: RollingUpdate
    rollingUpdate: # an old worker stops only when a new one has loaded its model
      maxSurge: 1
      maxUnavailable: 0
  progressDeadlineSeconds: 3600 # covers a model's download
  selector:
    matchLabels:
      app.kubernetes.io/name: llmbus
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: llmbus
        app.kubernetes.io/component: worker
        llmbus/queue: default # Prometheus puts it on this worker's metrics
    spec:
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named llmbus-redis would set LLMBUS_REDIS_PORT
      shareProcessNamespace: true # the pod's own init reaps what killed tools leave behind
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: worker
          image: llmbus-worker
          args: [serve]
          envFrom:
            - configMapRef:
                name: llmbus-bus
            - configMapRef:
                name: llmbus-worker
          env:
            - name: LLMBUS_REDIS_PASSWORD
              valueFrom:
                secretKeyRef:
                  name: llmbus
                  key: redis-password
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: llmbus
                  key: hf-token
                  optional: true
            - name: HOME # the image's own is read-only here
              value: /tmp
          ports:
            - name: metrics
              containerPort: 9400
          # /live also answers while the model loads or Redis is down, so neither causes a restart.
          startupProbe:
            httpGet:
              path: /live
              port: metrics
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet:
              path: /live
              port: metrics
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /ready
              port: metrics
            periodSeconds: 5
            timeoutSeconds: 5
          # The worker takes its number of threads and the size of its cache from the limits.
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
              ephemeral-storage: 4Gi
            limits:
              cpu: "2"
              memory: 4Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: cache
              mountPath: /cache
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: cache # downloads and packed weights; a shared claim spares each new pod both
          emptyDir: {}
        - name: tmp
          emptyDir: {}
