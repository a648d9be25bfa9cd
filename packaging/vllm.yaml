# vLLM's stock image as a co-tenant.
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm}
spec:
  replicas: 2
  selector: {matchLabels: {app: vllm}}
  template:
    metadata: {labels: {app: vllm}}
    spec:
      # A Service named vllm would otherwise set VLLM_PORT, which vLLM reads.
      enableServiceLinks: false
      containers:
        - name: vllm
          image: docker.io/vllm/vllm-openai:v0.26.0
          # The utilization is a share of the whole card, and must fit in the limit: 0.15 of 141 GiB is 21 GiB.
          # A fixed cache keeps vLLM from counting what the other pod allocates meanwhile as its own.
          args: [Qwen/Qwen3-0.6B, --gpu-memory-utilization, "0.15", --kv-cache-memory-bytes, "8589934592"]
          env:
            - {name: COTENANT_WEIGHT, value: "1"}
          resources:
            limits: {cotenant/gpu-gib: 24}
          ports: [{name: http, containerPort: 8000}]
          readinessProbe: {httpGet: {path: /health, port: http}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
---
apiVersion: v1
kind: Service
metadata: {name: vllm}
spec:
  selector: {app: vllm}
  ports: [{port: 8000, targetPort: http}]
