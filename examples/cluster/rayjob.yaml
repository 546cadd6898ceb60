# One search on Kubernetes, with KubeRay 1.6 or later:
#
#   kubectl create secret generic tune-harness-s3 --from-env-file=aws.env
#   kubectl apply -f examples/cluster/rayjob.yaml
#
# The image needs tune-harness[s3] and ray[default], and aws.env the usual AWS_ variables.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tune-harness
spec:
  entrypoint: python -m tune_harness --space lr_sweep --trials 200 --out s3://my-bucket/lr_sweep --gpus-per-trial 1
  # Each retry gets a new cluster, and the same command continues the search.
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: my-registry/tune-harness:latest
              # Only the driver reads and writes the experiment, so the workers get no credentials.
              envFrom:
                - secretRef:
                    name: tune-harness-s3
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: worker
                image: my-registry/tune-harness:latest
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
