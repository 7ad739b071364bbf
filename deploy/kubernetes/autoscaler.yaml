apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: foreknow
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: foreknow}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    # Any load saturates the cores, so scale on queue depth instead of CPU utilization.
    # Requires a custom metrics adapter, such as prometheus-adapter.
    - type: Pods
      pods:
        metric: {name: foreknow_queue_depth}
        target: {type: AverageValue, averageValue: "16"}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600} # A replica takes minutes to start.
