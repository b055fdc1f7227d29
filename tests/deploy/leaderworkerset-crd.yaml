# A stand-in for the LeaderWorkerSet controller's definition, with only the fields that the chart writes.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: leaderworkersets.leaderworkerset.x-k8s.io}
spec:
  group: leaderworkerset.x-k8s.io
  scope: Namespaced
  names: {kind: LeaderWorkerSet, plural: leaderworkersets}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [leaderWorkerTemplate]
              properties:
                replicas: {type: integer}
                startupPolicy: {type: string, enum: [LeaderCreated]}
                rolloutStrategy:
                  type: object
                  properties:
                    type: {type: string, enum: [RollingUpdate]}
                    rollingUpdateConfiguration:
                      type: object
                      properties:
                        maxSurge: {x-kubernetes-int-or-string: true}
                        maxUnavailable: {x-kubernetes-int-or-string: true}
                leaderWorkerTemplate:
                  type: object
                  properties:
                    size: {type: integer}
                    restartPolicy: {type: string, enum: [None]}
                    workerTemplate: {type: object, x-kubernetes-preserve-unknown-fields: true}
