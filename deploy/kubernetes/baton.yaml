# Made from the Helm chart by deploy/kubernetes/render. Change it with an overlay, not here.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-internal
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
  policyTypes: [Ingress]
  ingress:
    # On every port, because UCX, NCCL and ranks choose their own.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-http
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: router
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000, protocol: TCP}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-router
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: router
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: router
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-prefill
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: prefill
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: prefill
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-decode
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: decode
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: decode
---
apiVersion: v1
kind: Service
metadata:
  name: baton
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: router
    app.kubernetes.io/version: "0.1.0"
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: router
  ports:
    - name: http
      port: 8000
      targetPort: http
      appProtocol: http
---
apiVersion: v1
kind: Service
metadata:
  name: baton-control
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: control
    app.kubernetes.io/version: "0.1.0"
spec:
  clusterIP: None
  # Workers find every router by this name, and a router is ready only once they have.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: router
  ports:
    - {name: control, port: 8100, targetPort: control}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-router
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: router
    app.kubernetes.io/version: "0.1.0"
  annotations:
    baton/weights: "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
spec:
  replicas: 1
  # Time for workers and routers to find a new pod, before an old one goes.
  minReadySeconds: 30
  progressDeadlineSeconds: 3600
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: router
  template:
    metadata:
      labels:
        app.kubernetes.io/component: router
        app.kubernetes.io/instance: baton
        app.kubernetes.io/name: baton
    spec:
      # A Service called baton would otherwise set BATON_PORT=tcp://..., which is a flag.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 3600
      # So that the loss of one node leaves some of each role.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
              app.kubernetes.io/component: router
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: pull
          image: "baton:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [sh, -c, 'HF_HUB_OFFLINE=1 baton pull "$@" 2>/dev/null || exec baton pull "$@"', pull]
          args:
            - "HuggingFaceTB/SmolLM2-135M-Instruct"
            - "--revision=12fd25f77366fa6b3b4b768ec3050bf629380bac"
            - "--no-weights"
          env:
            - {name: HF_HOME, value: /models}
          volumeMounts:
            - {name: model, mountPath: /models}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 250m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
      containers:
        - name: router
          image: "baton:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [baton-router]
          args:
            - "--model=HuggingFaceTB/SmolLM2-135M-Instruct"
            - "--revision=12fd25f77366fa6b3b4b768ec3050bf629380bac"
            - "--control-host=0.0.0.0"
            - "--advertise-host=$(POD_IP)"
            - "--control-port=8100"
            - "--host=0.0.0.0"
            - "--port=8000"
            - "--kv-tokens=16384"
            - "--threads=2"
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: BATON_CLUSTER_TOKEN
              valueFrom: {secretKeyRef: {"key":"token","name":"baton-token"}}
            - {name: HF_HOME, value: /models}
          ports:
            - {name: control, containerPort: 8100}
            - {name: http, containerPort: 8000}
          lifecycle:
            # New connections still arrive until every node has seen this pod leave the Service.
            preStop: {exec: {command: [sleep, "5"]}}
          startupProbe:
            httpGet: {path: /health, port: http, scheme: HTTP}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 24
          readinessProbe:
            httpGet: {path: /ready, port: http, scheme: HTTP}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http, scheme: HTTP}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
            # A hung process will finish nothing.
            terminationGracePeriodSeconds: 5
          resources:
            requests:
              cpu: 250m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: model, mountPath: /models, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: model
          emptyDir: {}
        - {name: tmp, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-prefill
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: prefill
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 1
  # Time for workers and routers to find a new pod, before an old one goes.
  minReadySeconds: 30
  progressDeadlineSeconds: 5400
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: prefill
  template:
    metadata:
      labels:
        app.kubernetes.io/component: prefill
        app.kubernetes.io/instance: baton
        app.kubernetes.io/name: baton
    spec:
      # A Service called baton would otherwise set BATON_PORT=tcp://..., which is a flag.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120
      # So that the loss of one node leaves some of each role.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
              app.kubernetes.io/component: prefill
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: pull
          image: "baton:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [sh, -c, 'HF_HUB_OFFLINE=1 baton pull "$@" 2>/dev/null || exec baton pull "$@"', pull]
          args:
            - "HuggingFaceTB/SmolLM2-135M-Instruct"
            - "--revision=12fd25f77366fa6b3b4b768ec3050bf629380bac"
          env:
            - {name: HF_HOME, value: /models}
          volumeMounts:
            - {name: model, mountPath: /models}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 1
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
      containers:
        - name: prefill
          image: "baton:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [baton-prefill]
          args:
            - "--model=HuggingFaceTB/SmolLM2-135M-Instruct"
            - "--revision=12fd25f77366fa6b3b4b768ec3050bf629380bac"
            - "--control-host=0.0.0.0"
            - "--advertise-host=$(POD_IP)"
            - "--control-port=8100"
            - "--router=baton-control:8100"
            - "--probe-port=8001"
            - "--device=cpu"
            - "--kv-tokens=16384"
            - "--threads=2"
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: BATON_CLUSTER_TOKEN
              valueFrom: {secretKeyRef: {"key":"token","name":"baton-token"}}
            - {name: HF_HOME, value: /models}
          ports:
            - {name: control, containerPort: 8100}
            - {name: probe, containerPort: 8001}
          startupProbe:
            httpGet: {path: /ready, port: probe, scheme: HTTP}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /ready, port: probe, scheme: HTTP}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: probe, scheme: HTTP}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
            # A hung process will finish nothing.
            terminationGracePeriodSeconds: 5
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 1
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: model, mountPath: /models, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: model
          emptyDir: {}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 64Mi}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-decode
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: "baton"
    app.kubernetes.io/component: decode
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 1
  # Time for workers and routers to find a new pod, before an old one goes.
  minReadySeconds: 30
  progressDeadlineSeconds: 5400
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: "baton"
      app.kubernetes.io/component: decode
  template:
    metadata:
      labels:
        app.kubernetes.io/component: decode
        app.kubernetes.io/instance: baton
        app.kubernetes.io/name: baton
    spec:
      # A Service called baton would otherwise set BATON_PORT=tcp://..., which is a flag.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 3600
      # So that the loss of one node leaves some of each role.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: baton
              app.kubernetes.io/instance: "baton"
              app.kubernetes.io/component: decode
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: pull
          image: "baton:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [sh, -c, 'HF_HUB_OFFLINE=1 baton pull "$@" 2>/dev/null || exec baton pull "$@"', pull]
          args:
            - "HuggingFaceTB/SmolLM2-135M-Instruct"
            - "--revision=12fd25f77366fa6b3b4b768ec3050bf629380bac"
          env:
            - {name: HF_HOME, value: /models}
          volumeMounts:
            - {name: model, mountPath: /models}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 1
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
      containers:
        - name: decode
          image: "baton:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [baton-decode]
          args:
            - "--model=HuggingFaceTB/SmolLM2-135M-Instruct"
            - "--revision=12fd25f77366fa6b3b4b768ec3050bf629380bac"
            - "--control-host=0.0.0.0"
            - "--advertise-host=$(POD_IP)"
            - "--control-port=8100"
            - "--router=baton-control:8100"
            - "--probe-port=8001"
            - "--device=cpu"
            - "--kv-tokens=16384"
            - "--threads=2"
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: BATON_CLUSTER_TOKEN
              valueFrom: {secretKeyRef: {"key":"token","name":"baton-token"}}
            - {name: HF_HOME, value: /models}
          ports:
            - {name: control, containerPort: 8100}
            - {name: probe, containerPort: 8001}
          startupProbe:
            httpGet: {path: /ready, port: probe, scheme: HTTP}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /ready, port: probe, scheme: HTTP}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: probe, scheme: HTTP}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
            # A hung process will finish nothing.
            terminationGracePeriodSeconds: 5
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 1
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: model, mountPath: /models, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: model
          emptyDir: {}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 64Mi}}
