{{- $name := .Release.Name }}
{{- if and (gt (int .Values.replicas) 1) (not .Values.databaseSecret) }}
{{- fail "several replicas need `databaseSecret`" }}
{{- end }}
{{- if and .Values.databaseSecret (not .Values.settings.s3) }}
{{- fail "with `databaseSecret` the pods keep no files, so `settings.s3` is needed too" }}
{{- end }}
{{- $image := required "set `image` to one that is built from the Dockerfile" .Values.image }}
{{- $kubernetes := dict "name" $name "namespace" .Release.Namespace "neap_image" $image "url" (printf "http://%s.%s.svc:7070" $name .Release.Namespace) }}
{{- $own := dict "listen" "0.0.0.0:7070" "http_listen" "0.0.0.0:7071" "allow_plaintext" true "token_file" "/keys/token" "secrets_key_file" "/keys/secrets.key" "kubernetes" $kubernetes }}
{{- $settings := mergeOverwrite (deepCopy .Values.settings) $own | toYaml }}
apiVersion: v1
kind: Secret
metadata: {name: {{ $name }}-settings}
stringData:
  config.yaml: {{ $settings | quote }}
{{- if not .Values.keysSecret }}
{{- $earlier := (lookup "v1" "Secret" .Release.Namespace (printf "%s-keys" $name)).data | default dict }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-keys
  # Without it, the secrets in the database could never be read again.
  annotations: {helm.sh/resource-policy: keep}
data:
  {{- range list "token" "secrets.key" }}
  {{ . }}: {{ get $earlier . | default (randAlphaNum 64 | sha256sum | b64enc) }}
  {{- end }}
{{- end }}
{{- if not .Values.databaseSecret }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.volume.storageClassName }}
  storageClassName: {{ . }}
  {{- end }}
  resources: {requests: {storage: {{ .Values.volume.size }}}}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ $name }}}
spec:
  replicas: {{ .Values.replicas }}
  strategy: {type: {{ if .Values.databaseSecret }}RollingUpdate{{ else }}Recreate{{ end }}}
  selector:
    matchLabels: &labels {app.kubernetes.io/name: neap, app.kubernetes.io/instance: {{ $name }}}
  template:
    metadata:
      labels: *labels
      annotations: {checksum/settings: {{ sha256sum $settings | quote }}}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: *labels}}
      securityContext: {runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: neap
          image: {{ $image }}
          args: [server, --config, /settings/config.yaml{{ if .Values.databaseSecret }}, --advertise, $(POD_IP){{ end }}]
          env:
            - {name: NEAP_HOME, value: /data/home}
            - {name: TMPDIR, value: /data}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- with .Values.databaseSecret }}
            - {name: NEAP_DATABASE, valueFrom: {secretKeyRef: {name: {{ . }}, key: url}}}
            {{- end }}
          ports: [{name: api, containerPort: 7070}, {name: gateway, containerPort: 7071}]
          readinessProbe: {httpGet: {path: /readyz, port: api}, periodSeconds: 2, failureThreshold: 2}
          livenessProbe: {httpGet: {path: /healthz, port: api}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          # It closes its ports at once, and the Service must have let go of it by then.
          lifecycle: {preStop: {sleep: {seconds: 3}}}
          resources: {{ toJson .Values.resources }}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: data, mountPath: /data}, {name: settings, mountPath: /settings}, {name: keys, mountPath: /keys}]
      volumes:
        - {name: settings, secret: {secretName: {{ $name }}-settings}}
        - {name: keys, secret: {secretName: {{ .Values.keysSecret | default (printf "%s-keys" $name) }}}}
        - {name: data, {{ if .Values.databaseSecret }}emptyDir: {}{{ else }}persistentVolumeClaim: {claimName: {{ $name }}}{{ end }}}
---
apiVersion: v1
kind: Service
metadata: {name: {{ $name }}}
spec:
  type: {{ .Values.service.type }}
  selector: {app.kubernetes.io/name: neap, app.kubernetes.io/instance: {{ $name }}}
  ports: [{name: api, port: 7070}, {name: gateway, port: 7071}]
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: {{ $name }}}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app.kubernetes.io/name: neap, app.kubernetes.io/instance: {{ $name }}}}
{{- end }}
