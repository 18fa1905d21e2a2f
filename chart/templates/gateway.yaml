{{- if .Values.gateways }}
{{- $name := .Release.Name }}
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ $name }}-gateway}
spec:
  replicas: {{ .Values.gateways }}
  selector:
    matchLabels: &labels {app.kubernetes.io/name: neap-gateway, app.kubernetes.io/instance: {{ $name }}}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: *labels}}
      securityContext: {runAsUser: 65532, runAsGroup: 65532, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: gateway
          image: {{ .Values.image }}
          args: [gateway, --listen, "0.0.0.0:7071", --allow-plaintext]
          env:
            - {name: NEAP_URL, value: "http://{{ $name }}.{{ .Release.Namespace }}.svc:7070"}
            - {name: NEAP_TOKEN, valueFrom: {secretKeyRef: {name: {{ .Values.keysSecret | default (printf "%s-keys" $name) }}, key: token}}}
          readinessProbe: {tcpSocket: {port: 7071}, periodSeconds: 2}
          # It closes its ports at once, and the Service must have let go of it by then.
          lifecycle: {preStop: {sleep: {seconds: 3}}}
          resources: {{ toJson .Values.resources }}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
---
apiVersion: v1
kind: Service
metadata: {name: {{ $name }}-gateway}
spec:
  type: {{ .Values.service.type }}
  selector: {app.kubernetes.io/name: neap-gateway, app.kubernetes.io/instance: {{ $name }}}
  ports:
    - {name: gateway, port: 7071}
    {{- range .Values.gatewayPorts }}
    - {name: tcp-{{ . }}, port: {{ . }}}
    {{- end }}
{{- end }}
