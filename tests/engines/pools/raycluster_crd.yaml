# The few fields of a RayCluster that Reprise uses. The server checks the templates when pods are made from them.
# RAYCLUSTER_CRD=FILE runs the same tests with KubeRay's own definition.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: rayclusters.ray.io}
spec:
  group: ray.io
  scope: Namespaced
  names: {kind: RayCluster, plural: rayclusters}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            status: &anything {type: object, x-kubernetes-preserve-unknown-fields: true}
            spec:
              type: object
              required: [headGroupSpec]
              properties:
                suspend: {type: boolean}
                rayVersion: {type: string}
                authOptions: {type: object, properties: {mode: {type: string, enum: [disabled, token]}}}
                headGroupSpec:
                  type: object
                  required: [template]
                  properties:
                    serviceType: {type: string}
                    rayStartParams: &texts {type: object, additionalProperties: {type: string}}
                    template: *anything
                workerGroupSpecs:
                  type: array
                  items:
                    type: object
                    required: [groupName, template]
                    properties:
                      groupName: {type: string}
                      replicas: {type: integer}
                      minReplicas: {type: integer}
                      maxReplicas: {type: integer}
                      labels: *texts
                      rayStartParams: *texts
                      template: *anything
