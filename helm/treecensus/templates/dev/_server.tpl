{{/*
Render a single-pod server, reachable only from this namespace, with its data volume at /data.
Argument: a dict of root, name, values, user (a UID), port, secret (the Secret's data) and command.
*/}}
{{- define "treecensus.devServer" -}}
{{- $name := printf "treecensus-%s" .name }}
{{- $selectorLabels := include "treecensus.selectorLabels" .name }}
{{- $metadata := dict "name" $name "labels" (include "treecensus.labels" .root | fromYaml) }}
apiVersion: v1
kind: Secret
{{- /* Keep the Secret: the volume persists after uninstall and is unusable without these credentials. */}}
metadata: {{ merge (dict "annotations" (dict "helm.sh/resource-policy" "keep")) $metadata | toJson }}
stringData: {{ toJson .secret }}
---
apiVersion: v1
kind: Service
metadata: {{ toJson $metadata }}
spec:
  type: ClusterIP
  selector: {{ $selectorLabels }}
  ports: [{port: {{ .port }}}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ toJson $metadata }}
spec:
  podSelector: {matchLabels: {{ $selectorLabels }}}
  ingress: [{from: [{podSelector: {}}], ports: [{port: {{ .port }}}]}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{ toJson $metadata }}
spec:
  serviceName: {{ $name }}
  selector: {matchLabels: {{ $selectorLabels }}}
  template:
    metadata: {labels: {{ $selectorLabels }}}
    spec:
      automountServiceAccountToken: false
      securityContext: {{ include "treecensus.podSecurityContext" .user }}
      containers:
        - name: {{ .name }}
          image: {{ quote .values.image }}
          command: {{ toJson .command }}
          envFrom: [{secretRef: {name: {{ $name }}}}]
          ports: [{containerPort: {{ .port }}}]
          readinessProbe: {tcpSocket: {port: {{ .port }}}, periodSeconds: 2}
          resources: {requests: {cpu: 100m, memory: 256Mi}}
          securityContext: {{ include "treecensus.containerSecurityContext" . }}
          volumeMounts: [{name: data, mountPath: /data}, {name: scratch, mountPath: /tmp}]
      volumes:
        - {name: scratch, emptyDir: {}}
  {{- with .values.storage }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: {{ . }}}}}
  {{- else }}
        - {name: data, emptyDir: {}}
  {{- end }}
{{- end }}
