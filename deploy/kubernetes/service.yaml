apiVersion: v1
kind: Service
metadata:
  name: foreknow
spec:
  selector: {app: foreknow}
  ports:
    - {name: http, port: 8000, targetPort: http}
