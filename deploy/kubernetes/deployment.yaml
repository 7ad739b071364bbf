apiVersion: apps/v1
kind: Deployment
metadata:
  name: foreknow
spec:
  # `replicas` is omitted because the HorizontalPodAutoscaler sets it.
  selector:
    matchLabels: {app: foreknow}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: foreknow}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      enableServiceLinks: false # otherwise the Service sets FOREKNOW_PORT to a tcp:// address
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120 # covers the preStop sleep plus FOREKNOW_DEADLINE_SECONDS
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: foreknow
          image: foreknow
          ports:
            - {name: http, containerPort: 8000}
          envFrom:
            - configMapRef: {name: foreknow}
            - secretRef: {name: foreknow} # FOREKNOW_API_KEY, HF_TOKEN if needed, and the API keys of remote servers
          env:
            - name: OMP_NUM_THREADS # otherwise torch starts one thread per core of the node
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          resources:
            requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 8Gi} # the checkpoint and its int8 weights
            limits: {memory: 10Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          startupProbe: # The first start downloads the model.
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop: # Requests still arrive briefly after pod termination starts.
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
