apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - target: {kind: Deployment, name: smogcast-(forecaster|trainer)}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/image, value: "smogcast:gpu"}
      - {op: add, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu, value: 1}
      - op: add
        path: /spec/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  # On a GPU, the forecaster imports TensorFlow.
  - target: {kind: Deployment, name: smogcast-forecaster}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/resources/requests/memory, value: 3Gi}
      - {op: replace, path: /spec/template/spec/containers/0/resources/limits/memory, value: 3Gi}
