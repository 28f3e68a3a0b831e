# One dispatcher, with its journal on a volume, under a name that outlasts its pod.
apiVersion: v1
kind: Service
metadata:
  name: dataservice
  labels: &labels
    app.kubernetes.io/name: dataservice
    app.kubernetes.io/component: dispatcher
spec:
  selector: *labels
  ports:
    - {name: grpc, port: 5050, targetPort: grpc}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: dataservice-dispatcher
  labels: &labels
    app.kubernetes.io/name: dataservice
    app.kubernetes.io/component: dispatcher
spec:
  serviceName: dataservice
  replicas: 1
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: dispatcher
          image: dataservice
          command: [python, -m, dataservice.dispatcher]
          args:
            - --host=0.0.0.0  # kubectl port-forward dials localhost. In a cluster with IPv6 only, write "--host=::"
            - --advertise=$(POD_IP)
            - --port=5050
            - --work-dir=/var/lib/dataservice/state
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: DATASERVICE_TOKEN_FILE, value: /run/secrets/dataservice/token}
          ports:
            - {name: grpc, containerPort: 5050}
          # The kubelet has no token, so it cannot make gRPC calls.
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 5
          livenessProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /run/secrets/dataservice, readOnly: true}
            - {name: journal, mountPath: /var/lib/dataservice}
      volumes:
        - name: token
          secret: {secretName: dataservice-token, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: journal
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
