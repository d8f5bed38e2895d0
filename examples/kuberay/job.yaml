# Llama 3 8B on Kubernetes, with KubeRay: kubectl apply -f job.yaml. See docs/ray.md.
# The image needs megatron-ext with its `ray` extra, and `ray[default]` for KubeRay's own job API.
# The claim `training` must be ReadWriteMany. It holds the config file, the tokenizer and the token files.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: llama3-8b
spec:
  entrypoint: >-
    megatron-ext ray --address auto --min-ranks 8
    --config /training/llama3-8b.yaml --tokenizer-model /training/tokenizer --data-path /training/web_text_document
    --save /training/ckpt --load /training/ckpt --save-interval 200 --async-save
  # `ray job stop` sends TERM, on which the job saves. By default it kills the job 3 seconds later.
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "600"}
  shutdownAfterJobFinishes: true
  # The job ends with its head. The next cluster resumes it from /training/ckpt.
  backoffLimit: 3
  rayClusterSpec:
    headGroupSpec:
      # No rank runs on the head, so it can be a small node that is never preempted.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: &image YOUR-IMAGE
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: training, mountPath: /training}
          volumes: &volumes
            - name: training
              persistentVolumeClaim: {claimName: training}
    workerGroupSpecs:
      - groupName: gpus
        # KubeRay starts the job only when all of these are up, so ask for no more than --min-ranks needs.
        # To grow, raise `replicas` in the RayCluster that it has made; the job takes up each node that joins.
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {nvidia.com/gpu: "8", cpu: "64", memory: 1Ti}
                volumeMounts: *mounts
            volumes: *volumes
