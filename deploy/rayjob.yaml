# One job on a cluster of its own, whose workers scale from zero. docs/clusters.md has the steps; set the lines marked CHANGE.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: arcray
spec:
  entrypoint: python -m arcray run demo --data s3://BUCKET/photos --out s3://BUCKET/runs/first --workers 2  # CHANGE
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  backoffLimit: 2  # a new cluster continues the run from its last checkpoint
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 600}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - &ray
              name: ray
              image: REGISTRY/arcray:latest  # CHANGE to what deploy/Dockerfile built
              envFrom: [{secretRef: {name: arcray-storage}}]
              resources:
                limits: {cpu: "4", memory: 24Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            containers:
              - <<: *ray
                resources:
                  limits: {cpu: "14", memory: 48Gi}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            # Ray drains an evicted pod for this long, and training writes a checkpoint meanwhile.
            terminationGracePeriodSeconds: 110
            containers:
              - <<: *ray
                env: [{name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "100"}]
                resources:
                  limits: {cpu: "7", memory: 48Gi, nvidia.com/gpu: "1"}
