# Qwen3-4B at PP 2 x TP 2, in one pod with all four GPUs of its node. It needs KubeRay 1.6 or later.
# It has never been applied to a cluster. docs/tested.md says what was checked.
apiVersion: v1
kind: ConfigMap
metadata:
  name: enfilade
data:
  serve.yaml: |
    model: Qwen/Qwen3-4B
    pipeline-parallel-size: 2
    tensor-parallel-size: 2
    host: 0.0.0.0
    port: 8000
    show-progress: false
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: enfilade
spec:
  entrypoint: launch serve --config /etc/enfilade/serve.yaml
  backoffLimit: 3  # If the driver or the head dies, start again on a new cluster.
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true  # An engine that lacks GPUs asks for them, with a bundle for each stage.
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
        disable-usage-stats: "true"
      template:
        metadata:
          labels:
            app: enfilade-server
        spec:
          containers:
            - name: head
              image: &image registry.example.com/enfilade:latest
              env:
                - name: ENFILADE_API_KEY
                  valueFrom:
                    secretKeyRef: {name: enfilade, key: api-key}
                - &hub_token
                  name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: enfilade, key: hf-token, optional: true}
                - name: RAY_JOB_STOP_WAIT_TIME_S  # Time to drain after `ray job stop`.
                  value: "60"
              # These replace KubeRay's probes, so they ask Ray too. KubeRay submits the job only once this pod is
              # ready, so a port on which nothing listens yet (wget's code 4) must pass. A 503 is code 8.
              readinessProbe:
                exec:
                  command:
                    - sh
                    - -c
                    - >-
                      wget -q -t 1 -O /dev/null --no-proxy http://127.0.0.1:8265/api/gcs_healthz &&
                      { wget -q -t 1 -O /dev/null --no-proxy http://127.0.0.1:8000/health || [ $? = 4 ]; }
                periodSeconds: 5
                timeoutSeconds: 5
              # A dead engine ends the job by itself. This is for a server that no longer answers at all.
              livenessProbe:
                exec:
                  command:
                    - sh
                    - -c
                    - >-
                      wget -q -t 1 -O /dev/null --no-proxy http://127.0.0.1:8265/api/gcs_healthz &&
                      { wget -q -t 1 -O /dev/null --no-proxy http://127.0.0.1:8000/health || true; }
                initialDelaySeconds: 60
                periodSeconds: 15
                timeoutSeconds: 10
                failureThreshold: 20
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {memory: 16Gi}
              volumeMounts:
                - {name: config, mountPath: /etc/enfilade, readOnly: true}
                - &cache_mount {name: cache, mountPath: /home/enfilade/.cache}
          volumes:
            - {name: config, configMap: {name: enfilade}}
            - &cache {name: cache, emptyDir: {}}  # A claim here keeps the weights across restarts.
    workerGroupSpecs:
      # NCCL takes each pod for a machine of its own, so give a pod all of its node's GPUs.
      - groupName: nodes
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ranks
                image: *image
                env: [*hub_token]
                resources:
                  requests: {cpu: "16", memory: 64Gi}
                  limits: {memory: 64Gi, nvidia.com/gpu: 4}
                volumeMounts: [*cache_mount]
            volumes: [*cache]
---
apiVersion: v1
kind: Service
metadata:
  name: enfilade
spec:
  selector:
    app: enfilade-server
  ports:
    - {name: http, port: 8000, targetPort: 8000}
