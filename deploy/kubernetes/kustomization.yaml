# The CPU trial. It needs the Secret baton-token, and your image in place of `baton`: see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [baton.yaml]
