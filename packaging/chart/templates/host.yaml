apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-files
  labels: {{- include "cotenant.labels" . | nindent 4 }}
data: {{ toJson .Values.host.files }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-host
  labels: {{- include "cotenant.labels" . | nindent 4 }}
spec:
  # A new pod stops the node's radios, so the operator chooses when, by deleting the old one.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {{- include "cotenant.labels" . | nindent 6 }}
      app.kubernetes.io/component: host
  template:
    metadata:
      labels: {{- include "cotenant.labels" . | nindent 8 }}
        app.kubernetes.io/component: host
    spec:
      {{- include "cotenant.pod" . | nindent 6 }}
      {{- with .Values.host.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      # To drain, gate and end the pods' processes. MPS needs it too.
      hostPID: true
      hostNetwork: {{ .Values.host.hostNetwork }}
      # A host waits up to 120 s for its co-tenants, and 45 s for each of its children.
      terminationGracePeriodSeconds: 300
      containers:
        - name: host
          {{- include "cotenant.container" . | nindent 10 }}
          args: {{ concat (list "node" "--pods" "/var/lib/cotenant" "--metrics" (printf "0.0.0.0:%d" (int .Values.host.port))) (toStrings .Values.host.args) | toJson }}
          workingDir: /records
          env:
            - {name: COTENANT_RUNTIME_DIR, value: /var/lib/cotenant/control}
            - {name: COTENANT_CACHE_DIR, value: /var/cache/cotenant}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- include "cotenant.items" .Values.env | indent 12 }}
          securityContext:
            runAsUser: 0
            capabilities: {add: [SYS_PTRACE, SYS_NICE, IPC_LOCK, NET_RAW]}
          resources: {{ toJson .Values.host.resources }}
          ports: [{name: metrics, containerPort: {{ int .Values.host.port }}}]
          startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 150}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 2, timeoutSeconds: 2}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          volumeMounts:
            - {name: state, mountPath: /var/lib/cotenant}
            - {name: cache, mountPath: /var/cache/cotenant}
            - {name: shm, mountPath: /dev/shm}
            - {name: locks, mountPath: /dev/full}
            - {name: files, mountPath: /etc/cotenant}
            - {name: records, mountPath: /records}
            {{- include "cotenant.items" .Values.volumeMounts | indent 12 }}
      volumes:
        - {name: state, hostPath: {path: /var/lib/cotenant, type: DirectoryOrCreate}}
        - {name: cache, hostPath: {path: /var/cache/cotenant, type: DirectoryOrCreate}}
        - {name: shm, emptyDir: {medium: Memory}}
        # The locks of cards and cores are on this device, so a host outside Kubernetes sees them too.
        - {name: locks, hostPath: {path: /dev/full, type: CharDevice}}
        - {name: files, configMap: {name: {{ .Release.Name }}-files}}
        - {name: records, emptyDir: {}}
        {{- include "cotenant.items" .Values.volumes | indent 8 }}
