# Only for pods that use KubernetesClusterResolver. Give them this serviceAccountName.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: dataservice-resolver
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: dataservice-resolver
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: dataservice-resolver
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dataservice-resolver}
subjects:
  - {kind: ServiceAccount, name: dataservice-resolver}
