{{- $name := .Release.Name }}
{{- $allowed := .Values.settings.kubernetes }}
# RBAC cannot say "only in its own namespaces", so this does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ $name }}-server}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [namespaces]}
      - {apiGroups: [rbac.authorization.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [rolebindings]}
  matchConditions:
    - {name: server, expression: "request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'"}
  variables:
    - {name: labels, expression: "request.kind.kind == 'Namespace' ? dyn(object.metadata).?labels.orValue({}) : dyn(namespaceObject.metadata).?labels.orValue({})"}
  validations:
    - expression: >-
        variables.labels[?'neap/scheduler'].orValue('') == '{{ $name }}'
        && variables.labels[?'pod-security.kubernetes.io/enforce'].orValue('') in ['baseline', 'restricted']
        && (request.kind.kind != 'Namespace' || object.metadata.name.startsWith('{{ $name }}-'))
      message: Neap works only in its tenants' namespaces
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ $name }}-server}
spec: {policyName: {{ $name }}-server, validationActions: [Deny]}
---
# A Spark driver is a tenant's code that can make pods. Pod Security keeps those off the host, and this in their queue.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ $name }}-tenants}
spec:
  matchConstraints:
    namespaceSelector: {matchLabels: {neap/scheduler: {{ $name }}}}
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}]
  variables:
    - {name: isNew, expression: "request.operation == 'CREATE'"}
    - {name: isTenants, expression: "request.userInfo.username.startsWith('system:serviceaccount:' + request.namespace + ':')"}
    - {name: isTenantsNew, expression: variables.isTenants && variables.isNew}
  validations:
    - expression: "!variables.isNew || !has(object.spec.nodeName)"
      message: a tenant's pod may not choose its node
    - expression: >-
        !variables.isTenantsNew || object.spec.schedulerName == '{{ $name }}'
        || object.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'neap/quota')
      message: a tenant's pod must be scheduled by {{ $name }}
    - expression: >-
        !variables.isTenantsNew || object.spec.serviceAccountName == 'default'
        && !object.spec.?priorityClassName.orValue('').startsWith('system-')
        && object.spec.?runtimeClassName.orValue('') in {{ append $allowed.runtime_classes "" | toJson }}
      message: a tenant's pod may not have this service account, priority or runtime class
    - expression: >-
        !variables.isTenantsNew || [object.metadata.?labels.orValue({}), object.metadata.?annotations.orValue({})].all(keys, keys.all(key,
          !key.contains('/') || !key.startsWith('neap/') && {{ append $allowed.allowed_keys "kubernetes.io/limit-ranger" | toJson }}.exists(allowed,
            key == allowed || allowed.endsWith('*') && key.startsWith(allowed.substring(0, size(allowed) - 1)))))
      message: a tenant's pod may have only the prefixed labels and annotations of `kubernetes.allowed_keys`
    - expression: >-
        !variables.isTenants || variables.isNew || object.spec == oldObject.spec
        && object.metadata.?annotations == oldObject.metadata.?annotations
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && [object, oldObject].all(pod, pod.metadata.?labels.orValue({}).all(key,
          !key.contains('/') || object.metadata.?labels[?key] == oldObject.metadata.?labels[?key]))
      message: a tenant may change only a pod's plain labels
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ $name }}-tenants}
spec: {policyName: {{ $name }}-tenants, validationActions: [Deny]}
