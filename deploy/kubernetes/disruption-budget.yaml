apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: foreknow
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: foreknow}
