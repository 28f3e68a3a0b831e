apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [dispatcher.yaml, workers.yaml, resolver.yaml]
images:
  # Where you pushed the image of deploy/Dockerfile.
  - {name: dataservice, newName: registry.example.com/dataservice, newTag: latest}
