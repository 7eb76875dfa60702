apiVersion: apps/v1
kind: Deployment
metadata: {name: smogcast-forecaster}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: forecaster}
  template:
    metadata:
      labels: {app.kubernetes.io/component: forecaster}
    spec:
      containers:
        - name: smogcast
          args: [run, --role, "forecaster"]
          env: [{name: SMOGCAST_WORKERS, value: "1"}]  # The deployment scales by pods.
          # 0.14 GB and 45 kB for each station. The limit allows 1 GB more, to convert a graph.
          resources:
            requests: {cpu: 1, memory: 768Mi}
            limits: {memory: 2Gi}
---
# Requires KEDA. Without KEDA, remove this object and set spec.replicas above.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: smogcast-forecaster}
spec:
  scaleTargetRef: {name: smogcast-forecaster}
  minReplicaCount: 1
  maxReplicaCount: 12  # The number of partitions.
  triggers:
    - type: kafka
      metadata:
        bootstrapServers: set-by-kustomize
        consumerGroup: smogcast.forecaster
        topic: smogcast.readings
        offsetResetPolicy: earliest
        # One worker consumes a smaller lag in less time than a second pod takes to start.
        lagThreshold: "100000"
