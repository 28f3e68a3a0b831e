# Workers, as many as keep their CPUs 70% busy. Mount the data here at the paths that the trainer uses.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dataservice-worker
  labels: &labels
    app.kubernetes.io/name: dataservice
    app.kubernetes.io/component: worker
spec:
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 30  # more than --drain-timeout
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: dataservice
          command: [python, -m, dataservice.worker]
          args:
            - --dispatcher=dataservice:5050
            - --host=0.0.0.0  # kubectl port-forward dials localhost. In a cluster with IPv6 only, write "--host=::"
            - --advertise=$(POD_IP)
            - --port=5051
            - --data-port=5052
            - --executors=$(CPUS)
            - --drain-timeout=20
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: CPUS
              valueFrom: {resourceFieldRef: {resource: requests.cpu}}
            - {name: DATASERVICE_TOKEN_FILE, value: /run/secrets/dataservice/token}
          ports:
            - {name: grpc, containerPort: 5051}
            - {name: data, containerPort: 5052}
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
            requests: {cpu: "4", memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /run/secrets/dataservice, readOnly: true}
      volumes:
        - name: token
          secret: {secretName: dataservice-token, defaultMode: 0440}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: dataservice-worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: dataservice-worker}
  minReplicas: 1
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 300  # outlasts a validation run or a checkpoint
      policies:
        - {type: Percent, value: 25, periodSeconds: 60}
