apiVersion: apps/v1
kind: Deployment
metadata:
  name: llmbus-gateway
  labels:
    app.kubernetes.io/name: llmbus
    app.kubernetes.io/component: gateway
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: llmbus
      app.kubernetes.io/component: gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: llmbus
        app.kubernetes.io/component: gateway
    spec:
      terminationGracePeriodSeconds: 40 # preStop, then 25 s for open requests
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: gateway
          image: llmbus-gateway
          # Without --wait-for-worker, no request would reach the queue to wake the scaler.
          args: [gateway, --host, 0.0.0.0, --port, "8000", --wait-for-worker]
          envFrom:
            - configMapRef:
                name: llmbus-bus
          env:
            - name: LLMBUS_REDIS_PASSWORD
              valueFrom:
                secretKeyRef:
                  name: llmbus
                  key: redis-password
            - name: LLMBUS_API_KEY
              valueFrom:
                secretKeyRef:
                  name: llmbus
                  key: api-key
          ports:
            - name: http
              containerPort: 8000
          # /health needs no key, no Redis and no worker.
          livenessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop: # goes on accepting until the Service has stopped sending here
              exec:
                command: [sleep, "5"]
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
            limits:
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: scratch # uploads on their way to Redis, and the inputs of running batches
              mountPath: /tmp
      volumes:
        - name: scratch
          emptyDir:
            sizeLimit: 4Gi
---
apiVersion: v1
kind: Service
metadata:
  name: llmbus-gateway
  labels:
    app.kubernetes.io/name: llmbus
    app.kubernetes.io/component: gateway
spec:
  selector:
    app.kubernetes.io/name: llmbus
    app.kubernetes.io/component: gateway
  ports:
    - name: http
      port: 8000
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: llmbus-gateway
  labels:
    app.kubernetes.io/name: llmbus
    app.kubernetes.io/component: gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: llmbus
      app.kubernetes.io/component: gateway
