# A RayService for KubeRay 1.6 or later. Before `kubectl apply -f`:
#   - build and push both images (see the Dockerfile), and put their names below;
#   - give the claim a storageClassName that offers ReadWriteMany;
#   - kubectl create secret generic drover --from-literal=api-keys="$(openssl rand -hex 24)"
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: drover-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: drover
spec:
  excludeHeadPodFromServeSvc: true
  # After an upgrade, the old cluster stays whole until its requests have had `drain_timeout_s`.
  rayClusterDeletionDelaySeconds: 330
  serveConfigV2: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: ingress
        route_prefix: /
        import_path: serve_app:build_ingress
        args:
          default_model: chat
          drain_timeout_s: 300
          autoscaling: {min_replicas: 2, max_replicas: 2}
        deployments:
          - {name: Ingress, max_replicas_per_node: 1}
      - name: chat
        route_prefix: null
        import_path: serve_app:build_model
        args:
          source: unsloth/Qwen3.5-9B-GGUF:Q4_K_M
          context: auto
          cpus: 3
          gpus: 1
          drain_timeout_s: 300
          queue_timeout_s: 900        # time for a new GPU node to pull the image
          autoscaling: {min_replicas: 1, max_replicas: 4}
      - name: embed
        route_prefix: null
        import_path: serve_app:build_model
        args:
          source: sentence-transformers/all-MiniLM-L6-v2
          task: embed
          context: auto
          cpus: 2
          node_labels: {role: "!gpu"}
          drain_timeout_s: 300
          autoscaling: {min_replicas: 1, max_replicas: 8}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 120}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}   # no models here; the ingress takes no CPU
      template:
        spec:
          terminationGracePeriodSeconds: 600
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
          volumes: &volumes
            - name: models
              persistentVolumeClaim: {claimName: drover-models}
          containers:
            - name: ray-head
              image: registry.example.com/drover:0.1.0
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              volumeMounts: &mounts
                - {name: models, mountPath: /data}
              env: &env
                - name: DROVER_API_KEYS
                  valueFrom:
                    secretKeyRef: {name: drover, key: api-keys}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: drover, key: hf-token, optional: true}
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                # A reload would otherwise cut the streams that the old HAProxy holds after 120 s.
                - {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "86400"}
                - {name: RAY_worker_niceness, value: "0"}
                # Each of Ray's logs would otherwise grow to 3 GB.
                - {name: RAY_ROTATION_MAX_BYTES, value: "5000000"}
                - {name: RAY_ROTATION_BACKUP_COUNT, value: "1"}
                # Otherwise three pods lost while a model first loads would disable it for good.
                - {name: RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT, value: "1000"}
                # On SIGTERM: up to 240 s for replacements to start, then `drain_timeout_s`.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "540"}
    workerGroupSpecs:
      - groupName: cpu
        labels: {role: cpu}
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 600
            securityContext: *user
            volumes: *volumes
            containers:
              - name: ray-worker
                image: registry.example.com/drover:0.1.0
                resources:
                  requests: {cpu: "4", memory: 8Gi}
                  limits: {cpu: "4", memory: 8Gi}
                volumeMounts: *mounts
                env: *env
      - groupName: gpu
        labels: {role: gpu}
        minReplicas: 0
        maxReplicas: 5                  # one more than `chat` may use, for rolling updates
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 600
            securityContext: *user
            volumes: *volumes
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: registry.example.com/drover:0.1.0-cuda
                resources:
                  requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
                env: *env
